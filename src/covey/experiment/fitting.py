"""What an experiment takes from its data before it trains, and when privacy forbids that."""

import math
from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from covey.core import Architecture
from covey.core.references import name_of
from covey.core.tree import outline
from covey.data import FederatedData
from covey.data.encoding import Encoded
from covey.data.layers import is_public, layers, root, source_digest
from covey.data.sites import Sites
from covey.errors import DataError, SettingsError
from covey.experiment.settings import ExperimentSettings


def sized(settings: ExperimentSettings, model: Architecture, inputs: Any, targets: Any) -> Architecture:
    """Returns a standard model with its input shape and number of outputs filled in from the data."""
    if model.is_sized:
        return model
    if isinstance(settings.data, Sites):
        raise SettingsError(
            f"The aggregator has no data to take {name_of(model)}'s sizes from, so the plan must state them. "
            "`covey plan FILE` fills that in from a sample, and `covey stats` from the sites."
        )
    if not (isinstance(inputs, Tensor) and isinstance(targets, Tensor)):
        raise DataError(
            f"{name_of(model)} takes one tensor and one target, but a batch is {outline((inputs, targets))}."
        )
    private = _private(settings)
    if any(map(_has_encoded_images, private.values())) and not getattr(model, "input_shape", None):
        raise _must_state("the images' channels and size", "model.input_shape")
    classifies = settings.loss in (None, F.cross_entropy, F.nll_loss) or isinstance(settings.loss, nn.CrossEntropyLoss)
    if targets.is_floating_point() or (targets.ndim > 1 and not (classifies and targets.shape[1:] == (1,))):
        outputs = math.prod(targets.shape[1:])
    elif not private:
        outputs = 1 + max(data.largest_label() for data in settings._splits.values())
    elif not (outputs := getattr(model, "outputs", None) or _stated_classes(settings._splits["train"])):
        raise _must_state("the number of classes", "model.outputs")
    return model.sized(tuple(inputs.shape[1:]), outputs)


def refuse_private_fitting(settings: ExperimentSettings) -> None:
    """Refuses preprocessing fitted on private data, through which one client could change every input."""
    encoded = (view for data in settings._splits.values() for view in layers(data) if isinstance(view, Encoded))
    learnt = {view.fitted._learnt_from for view in encoded} - {None}
    if learnt and learnt & set(map(source_digest, _private(settings).values())):
        raise _must_state(
            "the categories' values, the label's classes and the features' means and deviations",
            "categories, classes and moments; or fit them on public data",
        )


def _private(settings: ExperimentSettings) -> Mapping[str, FederatedData]:
    privacy = settings.privacy
    splits = settings._splits.items()
    return {name: data for name, data in splits if privacy and name not in privacy.public and not is_public(data)}


def _has_encoded_images(data: FederatedData) -> bool:
    """Encoded images have whatever shape their files have."""
    source = root(data)
    return hasattr(source, "schema") and any("encoded" in kind for kind in source.columns.values())


def _stated_classes(train: FederatedData) -> int:
    fitted = next((view.fitted for view in layers(train) if isinstance(view, Encoded)), None)
    return 0 if fitted is None else 2 if fitted.label_above is not None else len(fitted.classes)


def _must_state(what: str, how: str) -> SettingsError:
    return SettingsError(
        f"Under privacy nothing may be read off the private data, and {what} would be. State them, as {how}."
    )
