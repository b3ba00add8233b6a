"""Keys made at the sites, an organisation's own authority, and expiry."""

import ipaddress
import shutil
import stat
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from fedopt.core.errors import InputError
from fedopt.transport.credentials import PURPOSES, Credentials, key_to_pem, read_certificates, to_pem
from fedopt_server.certificates import Request, issue, write_request
from fedopt_server.roster import Roster, fingerprint, read_roster
from tests.deployment.lab import all_exit, steered


class Holder:
    """A key and its certificate, made without fedopt."""

    def __init__(self, name, issuer=None, role=None, days=400, key=None):
        self.key, now = key or ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
        subject = x509.Name.from_rfc4514_string(f"CN={name},O=Hospital Trust")
        builder = x509.CertificateBuilder(
            issuer.certificate.subject if issuer else subject,
            subject,
            self.key.public_key(),
            x509.random_serial_number(),
            now - timedelta(100),
            now + timedelta(days),
        ).add_extension(x509.BasicConstraints(role is None, None), True)
        if role:
            host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
            builder = builder.add_extension(x509.ExtendedKeyUsage([PURPOSES[role]]), False)
            builder = builder.add_extension(host, False)
        self.certificate = builder.sign((issuer or self).key, hashes.SHA256())

    def save(self, folder, above, trusted):
        folder.mkdir(parents=True)
        (folder / "key.pem").write_bytes(key_to_pem(self.key))
        (folder / "cert.pem").write_bytes(to_pem(each.certificate for each in [self, *above]))
        (folder / "ca.pem").write_bytes(to_pem(each.certificate for each in trusted))
        return folder


def send_back(signed, site):
    for name in ("cert.pem", "ca.pem"):
        shutil.copy(signed / name, site)


def test_sites_and_server_train_with_keys_that_never_left_them(lab):
    out, folders = lab.folder / "issued", lab.folder / "credentials"
    lab.start("certs", "--request", "c0", "--out", folders / "c0").exits(saying="never leaves")
    requests = [folders / "c0/c0.csr", write_request(folders / "server", "server")]
    with pytest.raises(InputError, match=r"no cert\.pem yet.*c0\.csr"):
        Credentials.read(folders / "c0")
    signing = [word for path in requests for word in ("--sign", path)]
    lab.start("certs", "--hosts", "127.0.0.1", *signing, "--out", out).exits(saying=r"admits c0\.")
    assert list(out.rglob("key.pem")) == [out / "authority/key.pem"]
    assert all(stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in (folders / "c0").iterdir())
    for name in ("c0", "server"):
        send_back(out / name, folders / name)
    shutil.copy(out / "server/roster.txt", folders / "server")
    lab.secure = True
    all_exit(lab.server(*steered(1, "rounds=1")), lab.client(0))


def test_a_request_renews_but_cannot_take_over_a_name_or_undo_a_removal(tmp_path):
    out = tmp_path / "issued"
    own, other = (Request.read(write_request(tmp_path / folder, "north")) for folder in ("own", "other"))
    issue(out, ["host"], ["south"], days=5, requests=[own])
    first = read_certificates(out / "north/cert.pem")[0]

    assert Request.read(write_request(tmp_path / "own", "north")) == own
    issue(out, [], [], requests=[own])
    renewed, roster = read_certificates(out / "north/cert.pem")[0], Roster(out / "server")
    assert renewed.not_valid_after_utc > first.not_valid_after_utc + timedelta(700)
    assert roster.refusal("north", first) is None and roster.refusal("north", renewed) is None

    with pytest.raises(InputError, match=r"another key.*--remove 'north'"):
        issue(out, [], [], requests=[other])
    with pytest.raises(InputError, match="was removed"):
        issue(out, [], [], remove=["north"], requests=[own])
    issue(out, [], [], remove=["north", "south"], requests=[other])
    assert "not on the server's roster" in Roster(out / "server").refusal("north", renewed)

    issue(out, [], [], requests=[Request.read(write_request(tmp_path / "south", "south"))])
    assert not (out / "south/key.pem").exists()


def test_only_the_name_and_key_are_taken_from_a_request(tmp_path):
    def request(name, key=None):
        subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
        builder = x509.CertificateSigningRequestBuilder(subject)
        builder = builder.add_extension(x509.BasicConstraints(True, None), True)
        signed = builder.sign(key or ec.generate_private_key(ec.SECP384R1()), hashes.SHA256())
        (path := tmp_path / "request.pem").write_bytes(signed.public_bytes(serialization.Encoding.PEM))
        return Request.read(path)

    out = tmp_path / "issued"
    issue(out, ["host"], [], requests=[request("north")])
    extensions = read_certificates(out / "north/cert.pem")[0].extensions
    assert not extensions.get_extension_for_class(x509.BasicConstraints).value.ca
    for name, message in {"../up": "cannot be used", "authority": "reserved", "server": "--hosts"}.items():
        with pytest.raises(InputError, match=message):
            issue(out, [], [], requests=[request(name)])
    with pytest.raises(InputError, match="2048"):
        request("weak", rsa.generate_private_key(65537, 1024))
    with pytest.raises(InputError, match="no signing request"):
        Request.read(out / "north/cert.pem")


def test_chains_and_bundles_of_several_authorities_connect(lab):
    root, other_root = Holder("Root", key=rsa.generate_private_key(65537, 2048)), Holder("Other root")
    policy = Holder("Policy", root)
    issuing, lapsed = Holder("Issuing", policy), Holder("Root", days=-1, key=root.key)
    folder, first = lab.folder / "credentials", Holder("c0", issuing, "client")
    Holder("fed", issuing, "server").save(folder / "server", [issuing, policy], [other_root, root])
    first.save(folder / "c0", [], [lapsed, issuing, root, policy])
    Holder("c1", other_root, "client", days=20).save(folder / "c1", [other_root], [root])
    notepad = b"\xef\xbb\xbf" + (folder / "c1/ca.pem").read_bytes().replace(b"\n", b"\r\n")
    (folder / "c1/ca.pem").write_bytes(notepad)
    pin = bytes.fromhex(fingerprint(first.certificate)).hex(":").upper()
    (folder / "server/roster.txt").write_text(f"c0 {pin}\nc1\ngone\n")
    issue(folder, [], [], remove=["gone"])
    assert read_roster(folder / "server") == {"c0": fingerprint(first.certificate), "c1": None}

    lab.secure = True
    server, lasting, ending = lab.server(*steered(2, "rounds=1")), lab.client(0), lab.client(1)
    all_exit(server, lasting, ending)
    assert "expires in 19 day(s)" in ending.log and "expires" not in lasting.log


def test_an_organisations_intermediate_signs_requests(tmp_path):
    root = Holder("Root")
    issuing = Holder("Issuing", root, key=rsa.generate_private_key(65537, 2048))
    issuing.save(tmp_path / "issued/authority", [], [root])
    issue(tmp_path / "issued", ["host"], [], requests=[Request.read(write_request(tmp_path / "own", "a"))])
    send_back(tmp_path / "issued/a", tmp_path / "own")
    assert Credentials.read(tmp_path / "own").chain[1:] == (issuing.certificate, root.certificate)


def test_each_fault_in_a_chain_is_named(tmp_path):
    root = Holder("Root")
    issuing, lapsed = Holder("Issuing", root), Holder("Lapsed", root, days=-1)
    cases = {
        "CN=Issuing.* is missing": (Holder("a", issuing, "client"), [], [root]),
        "CN=Root.* is missing": (Holder("a", issuing, "client"), [issuing], [Holder("Root")]),
        "the authority 'Lapsed' has expired": (Holder("a", lapsed, "client"), [lapsed], [root]),
        "the certificate has expired": (Holder("a", root, "client", days=-1), [], [root]),
        "lacks clientAuth": (Holder("a", root, "server"), [], [root]),
    }
    for number, (message, (holder, above, trusted)) in enumerate(cases.items()):
        with pytest.raises(InputError, match=message):
            Credentials.read(holder.save(tmp_path / str(number), above, trusted)).require_purpose("client")


def test_the_roster_gives_notice_once_and_then_refuses(tmp_path, caplog):
    (tmp_path / "roster.txt").write_text("a\n")
    root, roster = Holder("Root"), Roster(tmp_path)
    ending, ended = (Holder("a", root, "client", days).certificate for days in (30, -1))
    assert roster.refusal("a", ending) is None and roster.refusal("a", ending) is None
    assert caplog.text.count("client a expires in 29 day(s)") == 1
    assert "has expired" in roster.refusal("a", ended)
