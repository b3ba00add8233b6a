"""Who gets in, and what each mistake in setting up is told."""

import shutil
import stat

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fedopt.core.errors import InputError
from fedopt.transport import federation_pb2 as pb
from fedopt.transport.credentials import Credentials
from fedopt.transport.stream import PROTOCOL
from fedopt_server.certificates import issue
from fedopt_server.roster import Roster, read_roster
from tests.deployment.lab import all_exit, free_port, steered
from tests.deployment.puppet import Puppet


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_certs_makes_private_folders_and_adds_to_them(lab):
    out = lab.folder / "made"
    lab.start("certs", "--hosts", "fed.example,10.0.0.1", "--clients", "a, St Mary", "--out", out).exits()
    assert {path.name for path in out.iterdir()} == {"authority", "server", "a", "St Mary"}
    assert all(stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in out.rglob("*"))
    before = files_in(out)
    assert len({content for name, content in before.items() if name.endswith("key.pem")}) == 4

    assert issue(out, [], ["a", "b"]) == [out / "b"]
    after = files_in(out)
    assert {name for name in before if after[name] != before[name]} == {
        "server/roster.txt",
        "authority/roster.txt",
    }
    assert list(read_roster(out / "server")) == ["a", "St Mary", "b"]
    assert Credentials.read(out / "b").name == "b"
    assert issue(out, ["10.0.0.1", "fed.example"], []) == []
    assert issue(out, ["other.example"], []) == [out / "server"]


@pytest.mark.parametrize(
    ("hosts", "clients", "message"),
    [
        ([], ["a"], "--hosts"),
        (["host:8443"], ["a"], "Leave out the port"),
        (["host"], ["../a"], "cannot be used"),
        (["host"], ["Server"], "reserved"),
        (["host"], ["a", "A"], "only in case"),
    ],
)
def test_certs_refuses_before_it_writes(tmp_path, hosts, clients, message):
    with pytest.raises(InputError, match=message):
        issue(tmp_path, hosts, clients)
    assert not files_in(tmp_path)


def test_a_roster_survives_editors_and_a_bad_edit(tmp_path):
    (tmp_path / "roster.txt").write_bytes(
        b"\xef\xbb\xbf# sites\r\n\r\n St Mary \r\nb\t" + b"AB" * 32 + b" # new\r\n"
    )
    roster = Roster(tmp_path)
    assert roster.entries == {"St Mary": None, "b": "ab" * 32}
    (tmp_path / "roster.txt").write_text("a, b\n")
    roster.refresh()
    assert roster.entries == {"St Mary": None, "b": "ab" * 32}


def test_only_the_rosters_certificates_get_in(lab):
    folder = lab.folder / "credentials"
    lab.certify("c0", "c1", "struck", "reissued")
    shutil.move(folder / "reissued", lab.folder / "lost")
    lab.certify("reissued")
    roster = folder / "server/roster.txt"
    roster.write_text("".join(line for line in roster.read_text().splitlines(True) if "struck" not in line))
    issue(lab.folder / "strangers", ["127.0.0.1"], ["c1"])
    server = lab.server(*steered(2, "rounds=1"))
    server.says("waiting for 2")

    authority, stranger = (folder / "c0/ca.pem").read_bytes(), Credentials.read(lab.folder / "strangers/c1")
    host = Credentials.read(folder / "server")
    for proof in ([], [stranger.key, stranger.certificate], [host.key, host.certificate]):
        with Puppet(lab.address, grpc.ssl_channel_credentials(authority, *proof)) as puppet:
            puppet.send(pb.Up(hello=pb.Hello(protocol=PROTOCOL, name="c1", partition=1)))
            assert puppet.ending()[0] == grpc.StatusCode.UNAVAILABLE
    refused = [
        ("c1", "credentials/c0", "the certificate is that of c0, and the client calls itself c1"),
        ("c1", "strangers/c1", "does not vouch for"),
        ("struck", "credentials/struck", "not on the server's roster"),
        ("reissued", "lost", "not on the server's roster"),
    ]
    clients = [lab.client(name, "--partition", 1, proof=["--credentials", own]) for name, own, _ in refused]
    for client, (_, _, message) in zip(clients, refused, strict=True):
        client.exits(2, message)
    assert "has joined" not in server.log

    own = Credentials.read(folder / "c0")
    with grpc.secure_channel(
        lab.address, grpc.ssl_channel_credentials(authority, own.key, own.certificate)
    ) as channel:
        for service in ("", "fedopt.v1.Federation"):
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
            assert answer.status == answer.SERVING
    all_exit(server, lab.client(0), lab.client(1))


def test_a_client_struck_off_the_roster_is_out_of_the_next_round(lab):
    lab.certify("c0", "c1")
    hold = lab.hold(0, 1)
    server, first, struck = (
        lab.server(*steered(2, "rounds=2", "server.quorum=1")),
        lab.client(0),
        lab.client(1),
    )
    lab.holds(0, 1)
    (lab.folder / "credentials/server/roster.txt").write_text("c0\n")
    hold.unlink()
    struck.exits(2, "roster")
    all_exit(server, first)
    assert [line["clients"] for line in lab.rows(name="clients")] == [["c0", "c1"], ["c0"]]


def test_each_mistake_in_setting_up_has_its_own_message(lab):
    lab.certify("c0")
    shutil.copytree(lab.folder / "credentials/c0", keyless := lab.folder / "keyless")
    (keyless / "key.pem").unlink()
    (keyless / "key.pem").mkdir()  # unreadable even to root
    (lab.folder / "file").touch()
    plain = lab.start("server", "--listen", "127.0.0.1:0", "--insecure", "--out", "plain")
    lab.server().says("listening")
    cases = [
        (
            1,
            "cannot reach the server.*Check that it runs",
            lab.client(0, "--patience", 0.2, address=f"127.0.0.1:{free_port()}"),
        ),
        (2, "uses TLS.*Give it --credentials", lab.client(0, proof=["--insecure"])),
        (2, "does not use TLS", lab.client(0, address=plain.says(r"listening on (\S+)")[1])),
        (2, "does not name the host 'localhost'.*--hosts", lab.client(0, address=f"localhost:{lab.port}")),
        (
            2,
            "cannot read keyless/key.pem.*belong to the user",
            lab.client(0, proof=["--credentials", "keyless"]),
        ),
        (2, "cannot write to file/state.*--state", lab.client(0, "--state", "file/state")),
        (2, "cannot write to file/run.*--out", lab.server(out="file/run")),
        (2, "the port is in use", lab.server(out="second")),
        (2, "--credentials DIR .* --insecure", lab.start("server", "--listen", lab.address)),
        (2, "expected HOST:PORT", lab.client(0, address="127.0.0.1")),
    ]
    for status, message, party in cases:
        party.exits(status, message)
    assert not lab.rows()


def test_a_removed_client_stays_out_and_a_renewed_server_keeps_the_roster(lab):
    out = lab.folder / "credentials"
    issue(out, ["host"], ["a", "b", "c"])
    first = read_roster(out / "server")
    lab.start("certs", "--remove", "b", "--out", out).exits(saying=r"admits a, c\. Copy")
    issue(out, [], ["d"])
    shutil.rmtree(out / "server")
    issue(out, ["host"], [])
    assert list(read_roster(out / "server")) == ["a", "c", "d"]
    with pytest.raises(InputError, match=r"--remove: .* no client 'aa'\. Did you mean 'a'"):
        issue(out, [], [], remove=["c", "aa"])
    assert issue(out, [], ["b", "c"]) == [out / "b"]
    assert [read_roster(out / "server")[name] == first[name] for name in "abc"] == [True, False, True]
