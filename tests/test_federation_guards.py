"""What the aggregator refuses, and that each refusal is one clear error."""

import asyncio
import io
import json
import math
import shutil
import socket
import ssl
import threading
from datetime import UTC, datetime, timedelta
from unittest.mock import AsyncMock, MagicMock, Mock

import pytest
import safetensors.torch
import torch
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from support import wait_until

import covey
from covey.deploy import pki, wire
from covey.deploy.aggregator.guard import Guard
from covey.deploy.credentials import Credentials
from covey.deploy.plan import Plan
from covey.deploy.protocol import SESSION, JoinRequest, Refusal, SiteTask
from covey.deploy.site.connection import Connection

SIZE = 64 * 16 + 16 + 16 * 10 + 10


def update(**changes):
    tensors = {"delta": torch.zeros(SIZE), "buffers": torch.zeros(0, dtype=torch.float64)}
    return wire.Message(changes.pop("head", {"weight": 1}), tensors | changes)


def by_hand(trial, site):
    """A site that has joined, and sends whatever the test likes."""
    link = Connection(trial.url, Credentials(trial.identity(site), "site"), None, 0)
    joining = JoinRequest(terms=Plan(trial.plan).for_aggregator().terms, sizes={"train": 60})
    link.headers[SESSION] = json.loads(link.ask("POST", "/join", joining.model_dump_json().encode()))["session"]
    return link


def open_socket(link):
    return link._pool.pool.queue[-1].sock


def refusal(link, *request):
    with pytest.raises(Refusal) as caught:
        link.ask(*request)
    return caught.value.code


def test_bad_updates_are_refused_with_a_reason_and_the_round_goes_on(federation):
    bad = [
        (update(delta=torch.zeros(30 * SIZE)), "oversized"),
        (update(delta=torch.zeros(SIZE - 1)), "malformed"),
        (update(delta=torch.zeros(SIZE).double()), "malformed"),
        (b"\xff" * 100, "malformed"),
        (b"".join(update().pieces) + b"more", "malformed"),
        (b"".join(update().pieces)[:-9], "malformed"),
        (update(head={"weight": -1}), "malformed"),
        (update(head={"weight": 1e39}), "malformed"),
        (update(head={"weight": 0}), "weight not positive and finite"),
        (update(delta=torch.full([SIZE], math.nan)), "values not finite"),
    ]
    trial = federation(rounds=len(bad) + 2, evaluation={"on": []})
    parties = [trial.serve(), trial.join(1), trial.join(2)]
    link = by_hand(trial, 0)
    for round, (body, code) in enumerate(bad, 1):
        assert SiteTask.parse(link.ask("GET", "/task")).round == round
        assert refusal(link, "PUT", f"/result/{round}-update", body) == code
    link.ask("GET", "/task")
    link.ask("PUT", "/result/11-update", update(delta=torch.full([SIZE], 1e30)))  # screening's to reject
    link.ask("GET", "/task")
    flipped = bytearray().join(update().pieces)
    flipped[-5] ^= 1
    assert refusal(link, "PUT", "/result/12-update", bytes(flipped)) == "damaged"  # which may be sent again
    assert refusal(link, "PUT", "/result/3-update", update()) == "late"
    parties[1].process.kill(), parties[2].process.kill()
    link.ask("PUT", "/result/12-update", update(head={"weight": 1e9}))
    assert refusal(link, "PUT", "/result/12-update", update()) in ("repeated", "late")
    assert refusal(link, "GET", "/nothing") == "protocol"
    expected = [{code: 1} for _, code in bad] + [{"values not finite": 1}]
    assert [own["rejections"] for own in trial.history[:11]] == expected
    assert {line["code"] for line in trial.audit("refused")} >= {code for _, code in bad}
    assert "Traceback" not in parties[0].said
    assert not list(trial.folder.glob("run/inbox/*.partial"))


def test_an_update_counts_once_and_by_the_size_that_its_site_joined_with(federation):
    trial = federation(rounds=1, evaluation={"on": []})
    trial.serve()
    links = [by_hand(trial, site) for site in trial.sites]
    for link, value, weight in zip(links, (3.0, 1.0, 2.0), (1e9, 1, 1), strict=True):
        link.ask("GET", "/task")
        link.ask("PUT", "/result/1-update", update(delta=torch.full([SIZE], value), head={"weight": weight}))
        assert value < 3 or refusal(link, "PUT", "/result/1-update", update()) == "repeated"
    assert SiteTask.parse(links[0].ask("GET", "/task")).kind == "done"
    before = covey.load(trial.plan).experiment.initial_model()[1].bias
    torch.testing.assert_close(safetensors.torch.load(trial.model)["1.bias"], before - 2)


def test_slow_and_silent_connections_hold_up_no_one(federation):
    trial = federation(federation={"sites": [0, 1, 2], "quorum": 2, "deadline": 0.3})
    trial.serve()
    link, silent = by_hand(trial, 0), [socket.create_connection(("127.0.0.1", trial.port)) for _ in range(20)]
    silent[0].sendall(b"GET / HTTP/1.1\r\n\r\n")
    others = [trial.join(1), trial.join(2)]
    name = SiteTask.parse(link.ask("GET", "/task")).name
    session = f"{SESSION}: {link.headers[SESSION]}"
    head = f"PUT /v2/result/{name} HTTP/1.1\r\nHost: x\r\n{session}\r\nContent-Length: 5000\r\n\r\n"
    open_socket(link).sendall(head.encode() + update().pieces[0])
    for party in others:
        party.ends()
    assert [own["missed"] for own in trial.history] == [[0]] * 3
    for connection in (link, *silent):
        connection.close()


def expire(trial, site, monkeypatch, after):
    class Earlier(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) - timedelta(days=1) + after

    with monkeypatch.context() as patch:
        patch.setattr(pki, "datetime", Earlier)
        renewed = pki.renew(trial.authority, site, days=1)
    if site is not None:
        pki.install(trial.identity(site), renewed)


def test_each_permanent_fault_is_one_error_with_no_retry(federation, monkeypatch, covey_cli):
    code = "from torch import nn\ndef net():\n    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))\n"
    trial = federation(code, model={"kind": "own:net"})
    aggregator, folder = trial.serve(), trial.folder
    pki.init(folder / "other", ["127.0.0.1"])
    foreign = trial.certify(0, folder / "other", folder / "foreign")
    mixed = shutil.copytree(foreign, folder / "mixed")
    shutil.copy(trial.authority / "authority.pem", mixed)
    expire(trial, 1, monkeypatch, timedelta(hours=-1))
    pki.revoke(trial.authority, 2)
    for name, text in (("edited", code + "# more\n"), ("wider", code.replace("10", "11"))):
        (folder / name).mkdir()
        shutil.copy(trial.plan, folder / name)
        (folder / name / "own.py").write_text(text)
    trial.certify("stranger")
    pki.renew(trial.authority, hosts=["localhost"])
    trial.url = f"https://localhost:{trial.port}"
    wait_until(lambda: covey_cli("status", trial.url, "--identity", trial.identity(0))[0] == 0)
    (folder / "few.csv").write_text("a,label\n1,0\n")
    cases = {
        "expired on": trial.join(1),
        "has been revoked": trial.join(2),
        "no valid aggregator's certificate": trial.join(0, "--identity", foreign, "--out=a"),
        "from another authority": trial.join(0, "--identity", mixed, "--out=b"),
        "Dial a host that its certificate names": trial.join(0, "--out=c", url=f"https://127.0.0.1:{trial.port}"),
        "client.lr is 0.2 at the site and 0.1 at the aggregator": trial.join(0, "--set", "client.lr=0.2", "--out=d"),
        "the code of the module 'own' differs": trial.join(0, "--plan=edited/plan.toml", "--out=e"),
        "other names, shapes or roles": trial.join(0, "--plan=wider/plan.toml", "--out=f"),
        "has no site 'stranger'": trial.join("stranger"),
        "no mode without TLS": trial.join(0, "--out=g", url=f"http://localhost:{trial.port}"),
        "The model cannot take the train inputs": trial.join(0, "--out=h", "--data=few.csv"),
    }
    for message, party in cases.items():
        said = party.ends(2)
        assert (message in said, "Trying again" in said, "Traceback (most" in said.partition("error: ")[0]) == (
            True,
            False,
            False,
        ), said
    assert covey_cli("status", trial.url, "--identity", trial.identity("stranger"))[0] == 2
    assert trial.status()["waiting_for"] == ["0", "1", "2"]
    assert "Traceback" not in aggregator.said


def test_tls_itself_turns_away_the_unknown_and_the_expired(federation, monkeypatch):
    trial = federation()
    trial.serve()
    pki.init(trial.folder / "other", ["127.0.0.1"])
    expire(trial, 1, monkeypatch, timedelta(hours=-1))

    def answer(folder):
        context = ssl.create_default_context(cafile=trial.authority / "authority.pem")
        if folder:
            context.load_cert_chain(folder / "certificate.pem", folder / "key.pem")
        with context.wrap_socket(
            socket.create_connection(("127.0.0.1", trial.port)), server_hostname="localhost"
        ) as tls:
            try:
                tls.sendall(b"GET /v2/status HTTP/1.1\r\nHost: x\r\n\r\n")
                return tls.recv(12)
            except OSError:
                return b""

    folders = (
        trial.identity(0),
        None,
        trial.identity(1),
        trial.certify(0, trial.folder / "other", trial.folder / "foreign"),
    )
    assert list(map(answer, folders)) == [b"HTTP/1.1 200", b"", b"", b""]


def test_an_open_connection_does_not_outlast_its_certificate(federation, monkeypatch):
    trial = federation()
    trial.serve()
    revoked = by_hand(trial, 0)
    expire(trial, 1, monkeypatch, timedelta(seconds=3))
    expiring = Connection(trial.url, Credentials(trial.identity(1), "site"), None, 5)
    expiring.ask("GET", "/status")
    stale = (trial.authority / "aggregator/revoked.crl").read_bytes()
    pki.revoke(trial.authority, 0)
    open_socket(revoked).sendall(b"POST /v2/join HTTP/1.1\r\nHost: x\r\nContent-Length: 999999999\r\n\r\n")
    assert open_socket(revoked).recv(12) == b"HTTP/1.1 403"  # with no byte of the body sent
    revoked.close()
    (trial.authority / "aggregator/revoked.crl").write_bytes(stale)
    assert refusal(revoked, "GET", "/status") == "revoked"
    wait_until(lambda: datetime.now(UTC) > expiring._credentials.party.expires)
    pki.install(trial.identity(1), pki.renew(trial.authority, 1))
    assert expiring.with_retries(lambda: expiring.ask("GET", "/status"))
    assert "expired" in [line["code"] for line in trial.audit("refused")]
    expiring.close()


def test_a_sites_certificate_cannot_act_as_the_server(federation):
    trial = federation(federation={"sites": ["localhost"]})
    impostor = Credentials(trial.identity("localhost"), "site").context(serving=True)

    def accept():
        with pytest.raises(OSError, match=r"(?i)alert|reset|eof"):
            impostor.wrap_socket(server.accept()[0], server_side=True)

    with socket.create_server(("127.0.0.1", 0)) as server:
        (thread := threading.Thread(target=accept)).start()
        with pytest.raises(covey.SettingsError, match=r"is not trusted: .*purpose"):
            covey.deploy.status(f"localhost:{server.getsockname()[1]}", identity=trial.identity("localhost"))
        thread.join()
    with pytest.raises(covey.SettingsError, match="the aggregator's is needed"):
        covey.deploy.serve(trial.plan, trial.folder / "run", identity=trial.identity("localhost"))


@pytest.mark.parametrize(
    ("through_proxy", "reply", "message"),
    [
        (True, b"HTTP/1.1 407 Who\r\n\r\n", "The proxy refuses .* 407 Who. Check its rules"),
        (True, b"HTTP/1.1 503 Busy\r\n\r\n", "has not answered: Tunnel connection failed: 503"),
        (False, b"HTTP/1.1 400 This is not TLS\r\n\r\n", "TLS with .* failed .* Check the port"),
    ],
)
def test_a_refusing_proxy_or_a_wrong_port_is_explained(federation, through_proxy, reply, message):
    trial = federation()

    def answer():
        with server.accept()[0] as peer:
            peer.recv(2**16)
            peer.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as server:
        (thread := threading.Thread(target=answer)).start()
        address = f"127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(covey.CoveyError, match=message):
            covey.deploy.status(address, identity=trial.identity(0), proxy=address if through_proxy else None)
        thread.join()


def test_retries_back_off_and_end(federation, monkeypatch):
    trial, waits = federation(), []
    monkeypatch.setattr("time.sleep", waits.append)
    monkeypatch.setattr("time.monotonic", lambda: 1 + sum(waits))
    link = Connection(trial.url, Credentials(trial.identity(0), "site"), None, 100)
    with pytest.raises(covey.RunError, match="has not answered for 100 seconds: Connection refused"):
        link.with_retries(lambda: link.ask("GET", "/status"))
    assert (waits[0], waits[1] <= 0.1, 5 <= waits[-1] <= 10, len(waits) < 30) == (0, True, True, True)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"model": {"kind": "mlp"}}, "the plan must state them. `covey plan"),
        ({"data": {"source": "a.csv", "standardize": True}}, "means and deviations.*`covey plan"),
        ({"data": {"source": "a.csv", "categories": ["ward"]}}, "each category's values"),
        ({"federation": {"sites": []}}, "should list the sites"),
        ({"federation": {"sites": [0], "quorum": 1}}, "a quorum needs a deadline"),
        ({"federation": {"sites": [0], "quorum": 2, "deadline": 1}}, "more than the 1 sites"),
        ({"aggregator": {"kind": "krum", "f": 1}}, "needs at least 5 updates"),
        ({"centralized": True}, "cannot pool"),
    ],
)
def test_a_plan_that_an_aggregator_cannot_run_is_refused(tables, message, federation):
    with pytest.raises(covey.SettingsError, match=message):
        Plan(federation(**tables).plan).for_aggregator()


def test_a_site_checks_its_labels_and_scaffold_holds_it_to_its_size(federation):
    trial = federation(client={"kind": "scaffold", "lr": 0.1})
    trial.serve()
    for site in trial.sites:
        by_hand(trial, site).close()
    wait_until(lambda: trial.status()["phase"] == "training")

    def join(labels):
        own = torch.zeros(len(labels), 1, 8, 8), torch.tensor(labels)
        covey.deploy.join(trial.url, trial.plan, data=own, identity=trial.identity(0), out=trial.folder / "site")

    with pytest.raises(covey.DataError, match="has the label 10, and the plan's model has 10 outputs"):
        join([0] * 9 + [10])
    with pytest.raises(covey.SettingsError, match=r"were \{'train': 60\} when it first joined"):
        join([0] * 9)


DTYPES = st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool])
TENSORS = st.dictionaries(
    st.text(max_size=5),
    st.builds(
        lambda shape, dtype: (torch.rand(shape) * 9).to(dtype), st.sampled_from([(), (0,), (2, 3), (300_000,)]), DTYPES
    ),
    max_size=3,
)


@given(tensors=TENSORS)
def test_a_message_reads_back_and_each_chunk_is_safetensors(tensors):
    message = wire.Message({"said": "é"}, tensors)
    content = b"".join(message.pieces)
    assert message.nbytes == len(content) <= wire.most_bytes(wire.forms_of(tensors))
    head, found = wire.read(io.BytesIO(content), lambda *_: None)
    assert head == {"said": "é"}
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)
    stream, pieces = io.BytesIO(content), {}
    while frame := stream.read(12):
        chunk = stream.read(int.from_bytes(frame[:4], "little"))
        assert (len(chunk) < 2**20 + 200, xxhash.xxh3_64_intdigest(chunk)) == (
            True,
            int.from_bytes(frame[4:], "little"),
        )
        for name, piece in safetensors.torch.load(chunk).items():
            pieces.setdefault(name, []).append(piece)
    expected = {name: own.flatten() for name, own in tensors.items() if own.numel()}
    torch.testing.assert_close({name: torch.cat(own) for name, own in pieces.items()}, expected, rtol=0, atol=0)


@given(at=st.integers(0, 10**6), value=st.integers(0, 255), mends_checksum=st.booleans())
def test_no_changed_byte_gets_past_the_parser_as_another_error(at, value, mends_checksum):
    chunks = [bytearray(own) for own in wire.Message({}, {"x": torch.ones(3), "y": torch.ones(2, 2)}).pieces]
    chunk = chunks[at % 3]
    before, chunk[at % len(chunk)] = chunk[at % len(chunk)], value
    if mends_checksum:
        chunk[4:12] = xxhash.xxh3_64_intdigest(bytes(chunk[12:])).to_bytes(8, "little")
    try:
        wire.read(io.BytesIO(b"".join(chunks)), lambda *_: None)
    except (wire.DamagedMessage, wire.MalformedMessage):
        assert before != value
    else:
        assert before == value or mends_checksum


def test_a_transfer_that_times_out_is_refused_with_a_reason():
    access, request = Mock(), MagicMock()
    access.admit.return_value.role = "aggregator"
    [middleware] = Guard(access, Mock(), [], "").application([], 1).middlewares
    response = asyncio.run(middleware(request, AsyncMock(side_effect=TimeoutError)))
    assert (response.status, json.loads(response.text)["reason"]) == (408, "Its transfer failed: it fell silent.")
