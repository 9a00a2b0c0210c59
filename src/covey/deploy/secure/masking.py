"""A site's side of a secure sum: the five phases of Bonawitz et al., 2017, with their signatures.

The site trusts nothing that the aggregator relays. It records each request in a journal before it answers, and never
answers one phase of a sum in two ways. So restarting either side cannot make it unmask a second set of survivors, or
reuse a mask on a second input.
"""

import hashlib
import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from xxhash import xxh3_128

from covey.core.tree import raw_bytes
from covey.deploy.credentials import Credentials
from covey.deploy.protocol import Advert, JsonMessage, Phase, Relayed, Result, SiteTask
from covey.deploy.secure import shamir
from covey.deploy.secure.keys import Aborted, Mask, SumContext, apply_masks, public_key
from covey.round.fixed_point import Integers

_BEFORE: dict[Phase, Phase] = {"shares": "keys", "input": "shares", "confirm": "input", "unmask": "confirm"}
_NONCE = bytes(12)
"""Each sealing key serves one sender, one recipient and one message."""
_USED_UP = Result(flaw="its masks are used up")


class Journal(JsonMessage):
    """What a site remembers of its secure sums."""

    round: int = -1
    """The latest round with a sum. The site refuses sums of earlier rounds."""
    begun: tuple[str, ...] = ()
    """That round's sums. Only the last one is still open."""
    secret: str = ""
    """All its keys for that sum are derived from this."""
    relayed: dict[Phase, Relayed] = {}  # noqa: RUF012 (pydantic copies defaults)
    asked: str = ""
    """What its input is for: the model's digest, and the task's settings."""
    sent: str = ""
    """The digest of its masked input."""
    evaluated: dict[str, tuple[str, list[int]]] = {}  # noqa: RUF012
    """For each kind of evaluation, what the last one was for, and its survivors."""

    def closed(self) -> "Journal":
        """Returns it without the last sum's secret, so that a later theft of the site's folder cannot unmask that."""
        return Journal(round=self.round, begun=self.begun, evaluated=self.evaluated)


class Work(NamedTuple):
    """Makes the site's input to a sum. Both functions are called only in the phase `input`."""

    model_digest: Callable[[], str]
    compute: Callable[[], tuple[Result, Integers]]


class _Shares(NamedTuple):
    """One holder's shares of a site's two secrets. At most one of them may ever be revealed."""

    seed: bytes
    masking_key: bytes


class JournalStore(Protocol):
    def read_journal(self) -> Journal: ...

    def write_journal(self, journal: Journal) -> None:
        """Returns once it is on disk."""


class Masker:
    def __init__(self, credentials: Credentials, sites: Sequence[str], store: JournalStore) -> None:
        self._credentials, self._sites, self._store = credentials, sites, store
        self._site = sites.index(credentials.party.name)

    def answer(self, task: SiteTask, context: SumContext, work: Work) -> tuple[Result, Integers]:
        """Answers one phase."""
        assert task.phase
        self._task, self._context, graph, journal = task, context, context.graph, self._store.read_journal()
        is_new = task.round > journal.round or (task.round == journal.round and task.work not in journal.begun)
        try:
            if why := graph.objection or (self._site not in graph.places and "it is not in this round's cohort"):
                raise Aborted(why)
            if is_new and task.phase == "keys":
                begun = (*journal.begun, task.work) if task.round == journal.round else (task.work,)
                journal = Journal(
                    round=task.round, begun=begun, secret=secrets.token_hex(32), evaluated=journal.evaluated
                )
            elif journal.begun[-1:] != (task.work,) or not journal.secret:
                return _USED_UP, {}
            elif task.phase in _BEFORE and _BEFORE[task.phase] not in journal.relayed:
                raise Aborted(f"the phase {task.phase!r} came before {_BEFORE[task.phase]!r}")
            if journal.relayed.get(task.phase, task.relayed) != task.relayed:
                raise Aborted(f"it was told something else before, in the phase {task.phase!r} of this very sum")
            self._draft = journal.model_copy(update={"relayed": journal.relayed | {task.phase: task.relayed}})
            steps = {"keys": self._advertise, "shares": self._share, "confirm": self._confirm, "unmask": self._reveal}
            result, message = self._mask(work) if task.phase == "input" else (steps[task.phase](), {})
        except Aborted as reason:
            return Result(objection=str(reason)), {}
        if not result.flaw:
            self._store.write_journal(self._draft)
        return result, message

    def _advertise(self) -> Result:
        keys = self._public_keys()
        signature = self._credentials.sign(self._context.message("advert", self._site, *keys.values()))
        return Result(
            advert=Advert(**keys, certificate=self._credentials.certificate().hex(), signature=signature.hex())
        )

    def _share(self) -> Result:
        """Checks its neighbours' keys, and seals shares of its two secrets for each of them."""
        adverts, graph = self._adverts, self._context.graph
        if not adverts.keys() <= graph.group(self._site) or len(adverts) < graph.threshold:
            raise Aborted("the keys that it was sent are too few, or not its neighbours'")
        if self._site not in adverts or self._public_keys() != _keys_in(adverts[self._site]):
            raise Aborted("its own keys were left out or changed")
        for peer, advert in adverts.items():
            message = self._context.message("advert", peer, *_keys_in(advert).values())
            if not self._is_signed(peer, advert.signature, message):
                raise Aborted(f"the keys of the site {self._sites[peer]!r} lack its certified signature for this sum")
        if len({key for each in adverts.values() for key in (each.sealing_key, each.masking_key)}) < 2 * len(adverts):
            raise Aborted("two of its neighbours' keys are the same")
        shares = {peer: b"".join(pair) for peer, pair in self._own_shares().items() if peer != self._site}
        return Result(
            shares={peer: self._seal(self._site, peer).encrypt(_NONCE, shares[peer], None).hex() for peer in shares}
        )

    def _mask(self, work: Work) -> tuple[Result, Integers]:
        """Masks its input with every neighbour whose shares have come, and with a mask of its own."""
        peers, context = self._held_shares().keys() - {self._site}, self._context
        if len(peers) + 1 < context.graph.threshold:
            raise Aborted("too few of its neighbours' shares have come")
        # It trains for one request only. A failure is not masked, so each further request could leak a bit of its data.
        model_digest, task = work.model_digest(), self._task
        asked = f"{model_digest} {task.counted} {task.personalized} {task.planned}"
        if self._draft.asked not in ("", asked):
            return _USED_UP, {}
        self._draft = self._draft.model_copy(update={"asked": asked})
        self._store.write_journal(self._draft)
        result, message = work.compute()
        if result.flaw:
            return result, {}
        # If sites were given different models or scales, their masks do not cancel, and the sum is noise.
        binding = hashlib.sha256(context.message(model_digest, self._draft.relayed["input"].capacity)).hexdigest()
        masking_key = self._secret("masking key")
        masks = [
            context.pair_mask(self._site, masking_key, peer, self._adverts[peer].masking_key, binding) for peer in peers
        ]
        message = {name: tensor.cpu().contiguous() for name, tensor in message.items()}
        apply_masks(message, [Mask(context.own_mask(self._secret("seed")), True), *masks])
        digest = xxh3_128(binding.encode())
        for tensor in message.values():
            digest.update(raw_bytes(tensor))
        if self._draft.sent not in ("", digest.hexdigest()):  # subtracting two messages would cancel the masks
            return _USED_UP, {}
        self._draft = self._draft.model_copy(update={"sent": digest.hexdigest()})
        return result.model_copy(update={"binding": binding}), message

    def _confirm(self) -> Result:
        """Signs the list of survivors, so that its neighbours can tell that they were all given the same."""
        survivors, graph = set(self._survivors), self._context.graph
        neighbours = survivors & graph.group(self._site)
        if (
            not survivors <= graph.places.keys()
            or self._site not in survivors
            or neighbours - self._held_shares().keys()
        ):
            raise Aborted("the survivors that it was told of are not among those who took part")
        if why := graph.shortfall(survivors):
            raise Aborted(why)
        if not self._draft.sent:
            raise Aborted("it is among the survivors, but has sent no input")
        if self._task.kind != "update":  # a model that a skipped round has left unchanged gives the same metrics again
            kind, now = self._task.work.partition("-")[2], (self._draft.asked.split()[0], self._survivors)
            if (last := self._draft.evaluated.get(kind, now))[0] == now[0] and last != now:
                raise Aborted("this very model has been evaluated with other survivors")
            self._draft = self._draft.model_copy(update={"evaluated": self._draft.evaluated | {kind: now}})
        return Result(signature=self._credentials.sign(self._context.message("survivors", self._survivors)).hex())

    def _reveal(self) -> Result:
        """Reveals its share of each survivor's seed, and of each dropout's masking key."""
        signatures, held = self._draft.relayed["unmask"].signatures, self._held_shares()
        message = self._context.message("survivors", self._survivors)
        if not signatures.keys() <= held.keys() & self._survivors or len(signatures) < self._context.graph.threshold:
            raise Aborted("too few of its neighbours have confirmed the survivors")
        for peer, signature in signatures.items():
            if not self._is_signed(peer, signature, message):
                raise Aborted(f"the site {self._sites[peer]!r} has not confirmed the same survivors")
        revealed = {peer: pair.seed if peer in self._survivors else pair.masking_key for peer, pair in held.items()}
        return Result(shares={peer: share.hex() for peer, share in revealed.items()})

    @property
    def _adverts(self) -> dict[int, Advert]:
        return self._draft.relayed["shares"].adverts

    @property
    def _survivors(self) -> list[int]:
        return self._draft.relayed["confirm"].survivors

    def _secret(self, *labels: object, length: int = 32) -> bytes:
        return self._context.derive(bytes.fromhex(self._draft.secret), *labels, length=length)

    def _public_keys(self) -> dict[str, str]:
        return {
            "sealing_key": public_key(self._secret("sealing key")),
            "masking_key": public_key(self._secret("masking key")),
            "seed_digest": self._context.seed_digest(self._secret("seed")),
        }

    def _own_shares(self) -> dict[int, _Shares]:
        def shares_of(name: str) -> dict[int, bytes]:
            # Twice the field's length, so that a coefficient's remainder is uniform.
            draws = (self._secret(name, power, length=64) for power in range(1, self._context.graph.threshold))
            return shamir.split(self._secret(name), list(map(int.from_bytes, draws)), self._adverts)

        seeds, keys = shares_of("seed"), shares_of("masking key")
        return {holder: _Shares(seeds[holder], keys[holder]) for holder in self._adverts}

    def _held_shares(self) -> dict[int, _Shares]:
        """Opens the shares that its neighbours have sealed for it, and adds its own."""
        held = {self._site: self._own_shares()[self._site]}
        for peer, sealed in self._draft.relayed["input"].shares.items():
            if peer == self._site or peer not in self._adverts:
                raise Aborted("a share is from a site whose keys it was not sent")
            try:
                opened = self._seal(peer, self._site).decrypt(_NONCE, bytes.fromhex(sealed), None)
            except InvalidTag:
                opened = b""
            if len(opened) != 2 * shamir.SHARE_BYTES:
                raise Aborted(f"the share from the site {self._sites[peer]!r} is malformed or replayed")
            held[peer] = _Shares(opened[: shamir.SHARE_BYTES], opened[shamir.SHARE_BYTES :])
        return held

    def _seal(self, sender: int, recipient: int) -> AESGCM:
        peer_key = self._adverts[recipient if sender == self._site else sender].sealing_key
        return AESGCM(self._context.agree(self._secret("sealing key"), peer_key, "shares", sender, recipient))

    def _is_signed(self, peer: int, signature: str, message: bytes) -> bool:
        certificate = bytes.fromhex(self._adverts[peer].certificate)
        return self._credentials.is_signed_by(self._sites[peer], certificate, bytes.fromhex(signature), message)


def _keys_in(advert: Advert) -> dict[str, str]:
    return advert.model_dump(include={"sealing_key", "masking_key", "seed_digest"})
