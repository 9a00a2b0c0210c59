"""Parts that do not go together."""

import logging

import torch

from covey.aggregate import MatrixRule, TrustingRule
from covey.core import Aggregator, Compressor, ServerOptimizer
from covey.core.references import name_of
from covey.errors import SettingsError

logger = logging.getLogger("covey")


def refuse_unsound(compressor: Compressor, aggregator: Aggregator, server: ServerOptimizer) -> None:
    if isinstance(aggregator, TrustingRule) and not compressor.in_model_space:
        raise SettingsError(
            f"{name_of(aggregator)} judges each update in the model's space, and {name_of(compressor)} has no update "
            "there to show it. Use a rule that needs no trusted data, or another compressor."
        )
    if compressor.server_momentum and server.init(torch.zeros(1)):
        raise SettingsError(
            f"{name_of(compressor)} has momentum of its own, and that of the server's {name_of(server)} would compound "
            "it. Set compressor.momentum=0, or use SGD without momentum."
        )


def warn_of_sparsity(compressor: Compressor, aggregator: Aggregator, size: int) -> None:
    """It is not refused, since clients whose largest values are in the same places do learn."""
    if isinstance(aggregator, MatrixRule) and aggregator.by_coordinate and compressor.density(size) < 0.5:
        logger.warning(
            "Under %s most of each coordinate's values are zero, and %s discards the others as outliers, so little "
            "may be learnt. Use a rule that judges whole updates, such as MultiKrum or GeometricMedian.",
            *map(name_of, (compressor, aggregator)),
        )
