"""The aggregator's side of a secure sum: it relays the sites' messages, adds their inputs, and removes the masks.

Each phase is closed on disk before the next begins, so a restarted aggregator comes to the same survivors.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from covey.core.memory import empty_vector
from covey.deploy.aggregator.answers import Answer, StoredAnswer
from covey.deploy.protocol import Advert, Phase, Relayed, SiteTask
from covey.deploy.secure import shamir
from covey.deploy.secure.keys import Aborted, Mask, SumContext, apply_masks, public_key
from covey.errors import printable
from covey.round.fixed_point import Integers, tally_of

T = TypeVar("T")
Ask: TypeAlias = Callable[[Mapping[str, SiteTask]], tuple[dict[str, Answer], str | None]]
"""Hands out tasks. Returns the answers, and why they are too few if they are."""


class Unmasker:
    def __init__(self, context: SumContext, sites: Sequence[str], tasks: Mapping[str, SiteTask], ask: Ask) -> None:
        self._context, self._graph, self._sites, self._ask = context, context.graph, sites, ask
        self._tasks = {position: tasks[site] for position, site in enumerate(sites) if site in tasks}
        self.dropouts: dict[str, str | None] = {}
        """The sites whose input is not in the sum, each with why its answer was refused, or None if none came."""
        self.survivors: dict[str, StoredAnswer] = {}
        self.capacity = 0

    def total(self, allowances: Callable[[], Mapping[int, int]]) -> Integers:
        """Runs the protocol and returns the sum of the survivors' messages, or raises `Aborted`."""
        keys = self._phase("keys", dict.fromkeys(self._tasks, Relayed()))
        adverts = {site: advert for site, answer in keys.items() if (advert := answer.result.advert)}
        shares = self._phase("shares", {site: Relayed(adverts=self._around(site, adverts)) for site in adverts})
        allowed = allowances()
        self.capacity = sum(allowed.values())
        inputs = self._phase(
            "input",
            {
                site: Relayed(
                    shares=self._sealed_for(site, shares), allowance=allowed.get(site, 0), capacity=self.capacity
                )
                for site in shares
            },
        )
        [binding, *others] = {answer.result.binding or "" for answer in inputs.values()}
        if others:
            raise Aborted("the sites have masked their inputs for different models")
        confirmed = self._phase("confirm", dict.fromkeys(inputs, Relayed(survivors=sorted(inputs))))
        signatures = {site: signature for site, answer in confirmed.items() if (signature := answer.result.signature)}
        revealed = self._phase(
            "unmask", {site: Relayed(signatures=self._around(site, signatures)) for site in confirmed}
        )
        masks = []
        for site in shares:
            secret = self._rebuilt(site, adverts[site], revealed, has_survived=site in inputs)
            if site in inputs:
                masks.append(Mask(self._context.own_mask(secret), False))
            else:  # adding the dropout's side of each pair mask cancels the survivor's side
                peers = self._around(site, inputs)
                masks += [
                    self._context.pair_mask(site, secret, peer, adverts[peer].masking_key, binding) for peer in peers
                ]
        apply_masks(total := _added(list(inputs.values())), masks)
        if tally_of(total).clients != len(inputs):
            raise Aborted("the masks do not cancel, so some site does not follow the protocol")
        self.survivors = {self._sites[site]: answer for site, answer in inputs.items()}
        return total

    def _phase(self, phase: Phase, relayed: Mapping[int, Relayed]) -> dict[int, StoredAnswer]:
        """Asks these sites, and returns the answers of those that are still there."""
        if why := self._graph.shortfall(relayed.keys()):
            raise Aborted(why)
        changes = {site: {"phase": phase, "relayed": relayed[site]} for site in relayed}
        answers, missed_quorum = self._ask(
            {self._sites[site]: self._tasks[site].model_copy(update=changes[site]) for site in relayed}
        )
        stored = {
            site: answer for site in relayed if isinstance(answer := answers.get(self._sites[site]), StoredAnswer)
        }
        decides_survivors = phase in ("keys", "shares", "input")
        if decides_survivors:
            self.dropouts |= {site: why for site, why in answers.items() if not isinstance(why, StoredAnswer)}
        for site, answer in stored.items():
            if answer.result.objection:
                raise Aborted(f"the site {self._sites[site]!r} objects that {printable(answer.result.objection)}")
        if why := self._graph.shortfall(stored.keys()) or (missed_quorum if decides_survivors else None):
            raise Aborted(why)
        return stored

    def _around(self, site: int, entries: Mapping[int, T]) -> dict[int, T]:
        return {peer: entries[peer] for peer in sorted(self._graph.group(site)) if peer in entries}

    def _sealed_for(self, site: int, answers: Mapping[int, StoredAnswer]) -> dict[int, str]:
        senders = (peer for peer in self._around(site, answers) if peer != site)
        return {peer: self._share(answers, peer, site) for peer in senders}

    def _share(self, answers: Mapping[int, StoredAnswer], sender: int, subject: int) -> str:
        if subject not in (shares := answers[sender].result.shares):
            raise Aborted(f"the site {self._sites[sender]!r} has left out a share")
        return shares[subject]

    def _rebuilt(self, site: int, advert: Advert, revealed: Mapping[int, StoredAnswer], *, has_survived: bool) -> bytes:
        """Returns a survivor's seed or a dropout's masking key, once it matches what the site has advertised."""
        holders = self._around(site, revealed)
        secret = shamir.combine({holder: bytes.fromhex(self._share(revealed, holder, site)) for holder in holders})
        if has_survived:
            is_right = self._context.seed_digest(secret) == advert.seed_digest
        else:
            is_right = public_key(secret) == advert.masking_key
        if not is_right:
            raise Aborted(f"a share of a secret of the site {self._sites[site]!r} is malformed or replayed")
        return secret


def _added(answers: Sequence[StoredAnswer]) -> Integers:
    """Adds up the inputs from disk, a chunk at a time. A tensor that some site lacks stays masked, and is left out."""
    forms = {
        name: form for name, form in answers[0].forms.items() if all(each.forms.get(name) == form for each in answers)
    }
    total = {name: empty_vector(math.prod(shape), dtype) for name, (shape, dtype) in forms.items()}
    for answer in answers:
        for name, start, values in answer.pieces():
            if name in total:
                target = total[name][start : start + len(values)].numpy()
                np.add(0 if answer is answers[0] else target, values.numpy(), out=target)
    return {name: total[name].view(shape) for name, (shape, _) in forms.items()}
