import json
import re
import shutil
import subprocess

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from support import ROOT

import covey
from covey.deploy import pki
from covey.deploy.credentials import Credentials


@pytest.fixture
def command(covey_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments, status=0):
        found, output, errors = covey_cli("pki", *arguments)
        assert found == status, errors
        return output + errors

    return call


def told(output):
    return re.search(r"fingerprint: (\S+)", output)[1]


def test_a_site_is_certified_renewed_and_revoked_by_the_commands(command, tmp_path):
    authority = told(command("init", "--host", "hub.example.org", "--host", "10.0.0.7"))
    site = told(command("request", "../St Mary's"))
    [request] = tmp_path.glob("identity/*.csr")
    assert "Nothing was done" in command("sign", request, status=2)
    assert "not the one given" in command("sign", request, "--fingerprint", authority, status=2)
    assert told(command("sign", request, "--fingerprint", site.upper().replace("-", " "))) == authority
    [signed] = tmp_path.glob("authority/issued/*.crt")
    assert "not the one given" in command("install", signed, "--fingerprint", site, status=2)
    command("install", signed, "--fingerprint", authority)
    first = Credentials("identity", "site").party
    assert (first.name, first.role) == ("../St Mary's", "site")
    assert [own.stat().st_mode & 0o777 for own in tmp_path.rglob("key.pem")] == [0o600] * 3

    command("renew", first.name, "--days", 700)
    command("install", signed)
    second = Credentials("identity", "site").party
    assert (second.expires - first.expires).days == 335
    command("revoke", first.name)
    assert Credentials("authority/aggregator", "aggregator").revoked() == {first.serial, second.serial}
    assert command("list").count("revoked on") == 2
    assert "only with a new request" in command("renew", first.name, status=2)
    assert "key has been revoked" in command("sign", request, "--fingerprint", site, status=2)


def test_nothing_is_overwritten_or_taken_on_trust(command, tmp_path):
    command("init", "--host", "localhost")
    command("init", "--host", "localhost", "--authority", "other")
    assert "holds a key already" in command("init", "--host", "localhost", status=2)
    assert "is not a host" in command("init", "--host", "https://a:1", "--authority", "third", status=2)
    assert "cannot name a site" in command("request", "a\nb", status=2)
    own, rival = (told(command("request", "north", "--identity", name)) for name in ("identity", "rival"))
    authority = told(command("sign", "identity/north.csr", "--fingerprint", own))
    assert "another key" in command("sign", "rival/north.csr", "--fingerprint", rival, status=2)
    assert "not a certificate for the key" in command(
        "install", "authority/issued/north.crt", "--identity=rival", "--fingerprint", authority, status=2
    )
    with pytest.raises(covey.SettingsError, match="covey pki install"):
        Credentials("identity", "site")
    command("install", "authority/issued/north.crt", "--fingerprint", authority)
    command("sign", "identity/north.csr", "--fingerprint", own, "--authority=other")
    assert "another authority" in command("install", "other/issued/north.crt", status=2)
    assert "Did you mean 'north'" in command("revoke", "nort", status=2)
    shutil.copy("other/aggregator/revoked.crl", "authority/aggregator")
    with pytest.raises(covey.SettingsError, match="not the authority's"):
        Credentials("authority/aggregator", "aggregator").revoked()
    (tmp_path / "identity/key.pem").chmod(0o644)
    with pytest.raises(covey.SettingsError, match="chmod 600"):
        Credentials("identity", "site").context()
    (tmp_path / "identity/pki.json").write_text(json.dumps({"format_version": 2, "role": "site"}))
    with pytest.raises(covey.SettingsError, match="format version 2"):
        Credentials("identity", "site")


def test_a_request_gets_none_of_the_powers_that_it_asks_for(tmp_path):
    pki.init(tmp_path / "authority", ["hub"])
    greedy = (
        x509.CertificateSigningRequestBuilder()
        .subject_name(x509.Name.from_rfc4514_string("CN=hub,OU=aggregator"))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("hub")]), critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .sign(ec.generate_private_key(ec.SECP256R1()), hashes.SHA256())
    )
    (request := tmp_path / "hub.csr").write_bytes(greedy.public_bytes(serialization.Encoding.PEM))
    signed = pki.sign(tmp_path / "authority", request, pki.fingerprint(request)[1])
    certificate = x509.load_pem_x509_certificate(signed.read_bytes())
    extensions = {type(own.value): own.value for own in certificate.extensions}
    assert (certificate.subject.rfc4514_string(), extensions[x509.BasicConstraints].ca) == ("CN=hub,OU=site", False)
    assert x509.SubjectAlternativeName not in extensions

    def openssl_accepts(path, purpose):
        command = ["openssl", "verify", "-x509_strict", "-purpose", purpose, "-CAfile", "authority/authority.pem", path]
        return subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 0

    if shutil.which("openssl"):
        trials = [(signed, "sslclient"), (signed, "sslserver"), ("authority/aggregator/certificate.pem", "sslserver")]
        assert [openssl_accepts(*trial) for trial in trials] == [True, False, True]


def test_the_manuals_steps_for_four_machines(covey_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    steps, said = re.findall(r"\$ covey (pki .*)", (ROOT / "docs/study.md").read_text()), []
    for step in steps:
        for name, at in {"THE_AUTHORITYS": 0, "THE_SITES": 1}.items():
            step = step.replace(name, said[at]) if name in step else step
        status, output, errors = covey_cli(*step.split())
        assert status == 0, errors
        said += re.findall(r"fingerprint: (\S+)", output)
        for sent in (*tmp_path.glob("identity/*.csr"), *tmp_path.glob("authority/issued/*")):
            shutil.copy(sent, tmp_path)
    assert Credentials("identity", "site").party.name == "cleveland"
