"""A federation's certificate authority, the folders that it issues, and the requests that it signs."""

from __future__ import annotations

import ipaddress
import re
import secrets
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from fedopt.core.errors import InputError, SettingsError, suggest
from fedopt.core.files import replacing
from fedopt.transport.addresses import NAME_RULE, is_name
from fedopt.transport.credentials import (
    AUTHORITY,
    CERTIFICATE,
    KEY,
    PURPOSES,
    ROSTER,
    Credentials,
    common_name,
    key_to_pem,
    read_certificates,
    read_key,
    to_pem,
)
from fedopt_server.roster import Entries, fingerprint, is_pinned, key_fingerprint, read_roster, roster_text

AUTHORITY_FOLDER, SERVER_FOLDER = "authority", "server"
REMOVED = "removed.txt"  # in the authority's folder: certificates and keys that are never admitted again
AUTHORITY_DAYS = 3650
CLOCK_SKEW = timedelta(days=1)
LARGEST_REQUEST = 1 << 16

PublicKey = ec.EllipticCurvePublicKey | rsa.RSAPublicKey


class Request(NamedTuple):
    """All that is taken from a signing request. The extensions that it asks for are ignored."""

    name: str
    key: PublicKey

    @classmethod
    def read(cls, path: Path) -> Request:
        try:
            with path.open("rb") as file:
                request = x509.load_pem_x509_csr(file.read(LARGEST_REQUEST))
            key, signed = request.public_key(), request.is_signature_valid
        except OSError as error:
            raise InputError(f"--sign: cannot read {path}: {error.strerror}") from None
        except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
            raise InputError(f"--sign: {path} is no signing request, as `--request` writes one") from None
        if not signed:
            raise InputError(f"--sign: {path} was changed after it was made: its signature does not hold")
        if not isinstance(key, PublicKey) or not _suits_tls(key):
            raise InputError(f"--sign: the key in {path} must be P-256, P-384, or RSA of 2048 bits or more")
        return cls(common_name(request), key)


def write_request(out: Path, name: str, hosts: Sequence[str] = ()) -> Path:
    """Make a party's key, unless `out` has one, and return the path of a request to certify it.

    Args:
        out: becomes the party's folder of credentials.
        name: the party's.
        hosts: a server's names and addresses, for an authority that takes them from the request.
    """
    if name != SERVER_FOLDER:
        _check_names([name], [], "--request")
    addresses = list(map(_address, dict.fromkeys(hosts)))
    if (out / AUTHORITY_FOLDER / KEY).exists():
        raise InputError(f"{out} holds an authority. A request is made at the site, in a folder of its own.")
    held = common_name(_certificate(out)) if (out / CERTIFICATE).exists() else None
    if others := {held, *(path.stem for path in out.glob("*.csr"))} - {None, name}:
        raise InputError(f"{out} holds the key of {others.pop()!r}. Choose another --out.")
    key: Any = read_key(out / KEY) if (out / KEY).exists() else _new_key(out)
    purpose = x509.ExtendedKeyUsage([PURPOSES["server" if addresses or name == SERVER_FOLDER else "client"]])
    builder = x509.CertificateSigningRequestBuilder(_subject(name)).add_extension(purpose, critical=False)
    if addresses:
        builder = builder.add_extension(x509.SubjectAlternativeName(addresses), critical=False)
    path = out / f"{name}.csr"
    _write_private(path, builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
    return path


def issue(
    out: Path,
    hosts: Sequence[str],
    clients: Sequence[str],
    days: int = 730,
    remove: Sequence[str] = (),
    requests: Sequence[Request] = (),
) -> list[Path]:
    """Make whatever credentials `out` lacks, and return the folders that were written.

    Args:
        out: holds a folder for each party, and the authority's.
        hosts: the server's names and addresses. Its certificate is replaced if it has others.
        clients: the names to add. A certificate that exists is replaced only if it was removed.
        days: how long new certificates last.
        remove: the names to take off the roster.
        requests: of parties that keep their own keys. Their folders get none.
    """
    server, authority = out / SERVER_FOLDER, out / AUTHORITY_FOLDER
    addresses = list(map(_address, dict.fromkeys(hosts)))
    keys = dict(requests)
    if len(keys) < len(requests) or keys.keys() & set(clients):
        raise SettingsError("--sign: each name can have one key, and one is given twice")
    server_key = keys.pop(SERVER_FOLDER, None)
    roster, removed = _rosters(out, [*clients, *keys])
    for name in remove:
        if name not in roster | removed:
            raise SettingsError(
                f"--remove: the roster in {out} has no client {name!r}. {suggest(name, roster)}"
            )
        if name in roster:
            removed[name] = roster.pop(name)
    if not addresses and (server_key or not (roster or removed or (server / CERTIFICATE).exists())):
        raise SettingsError("--hosts: name every host name and address by which clients reach the server")
    _check_names(clients, list(roster), "--clients")
    _check_names(list(keys), [*roster, *clients], "--sign")
    for name, key in keys.items():
        _check_key(out, name, key, roster, removed)
    written = []
    if not (authority / CERTIFICATE).exists():
        if remove and not (addresses or clients or requests):  # an organisation's own authority signs
            _write_private(server / ROSTER, roster_text(roster).encode())
            return []
        if any(out.glob(f"*/{CERTIFICATE}")):
            raise InputError(f"{out} holds credentials but no {AUTHORITY_FOLDER}/ to sign more. Put it back.")
        name = f"fedopt authority {secrets.token_hex(4)}"
        written.append(_certify(authority, name, None, AUTHORITY_DAYS, []))
    signer = _read_signer(authority)
    if server_key or (addresses and set(addresses) != _addresses_in(server)):
        if (server / CERTIFICATE).exists() and not (server / KEY).exists():  # the server keeps its own
            server_key = server_key or _public_key(server)
        uses = [x509.ExtendedKeyUsage([PURPOSES["server"]]), x509.SubjectAlternativeName(addresses)]
        written.append(_certify(server, "server", signer, days, uses, server_key))
    for name in [*clients, *keys]:
        held = _certificate(out / name) if (out / name / CERTIFICATE).exists() else None
        if name in keys or held is None or (name in removed and is_pinned(removed[name], held)):
            uses = [x509.ExtendedKeyUsage([PURPOSES["client"]])]
            written.append(_certify(out / name, name, signer, days, uses, keys.get(name)))
        held, own_key = _certificate(out / name), name in keys or not (out / name / KEY).exists()
        roster[name] = key_fingerprint(held.public_key()) if own_key else fingerprint(held)
        removed.pop(name, None)
    server.mkdir(mode=0o700, exist_ok=True)
    for path, entries in (
        (server / ROSTER, roster),
        (authority / REMOVED, removed),
        (authority / ROSTER, roster),
    ):
        _write_private(path, roster_text(entries).encode())
    return written


def certificates_in(out: Path) -> dict[str, x509.Certificate]:
    """The authority's, the server's and those of the clients on the roster, as far as `out` has them."""
    names = [AUTHORITY_FOLDER, SERVER_FOLDER, *read_roster(out / SERVER_FOLDER)]
    return {name: _certificate(out / name) for name in names if (out / name / CERTIFICATE).exists()}


def _check_key(out: Path, name: str, key: PublicKey, roster: Entries, removed: Entries) -> None:
    """Anyone can write a request in any name, so one must not take over a client or undo a removal."""
    pins = {key_fingerprint(key)}
    if (out / name / CERTIFICATE).exists() and _public_key(out / name) == key:
        pins.add(fingerprint(_certificate(out / name)))
    if pins & set(removed.values()):
        raise InputError(
            f"--sign: the key of {name} was removed, and is not admitted again. "
            "The site makes a new one with --request, in a new folder."
        )
    if name in roster and roster[name] not in pins:
        raise InputError(
            f"--sign: {name} is on the roster with another key. To replace that, add --remove {name!r}."
        )


def _suits_tls(key: PublicKey) -> bool:
    if isinstance(key, rsa.RSAPublicKey):
        return key.key_size >= 2048
    return isinstance(key.curve, ec.SECP256R1 | ec.SECP384R1)


def _rosters(out: Path, named: Sequence[str]) -> tuple[Entries, Entries]:
    """Who is admitted, and who was. Deleting a line of the server's copy in `out` also removes a client."""
    authority = out / AUTHORITY_FOLDER
    kept, copy, removed = (
        read_roster(folder, file) if (folder / file).exists() else None
        for folder, file in ((authority, ROSTER), (out / SERVER_FOLDER, ROSTER), (authority, REMOVED))
    )
    if kept is None:  # the authority is new, or only the server's folder has a roster
        if copy is None and not named and (folders := _client_folders(out)):
            raise InputError(
                f"{out} has lost its roster. Put {SERVER_FOLDER}/{ROSTER} back, or name with --clients "
                f"those of {', '.join(folders)} that belong on it."
            )
        kept = copy or {}
    deleted = {name: pin for name, pin in kept.items() if copy is not None and name not in copy}
    return {name: pin for name, pin in kept.items() if name not in deleted}, (removed or {}) | deleted


def _client_folders(out: Path) -> list[str]:
    return sorted(
        {path.parent.name for path in out.glob(f"*/{CERTIFICATE}")} - {AUTHORITY_FOLDER, SERVER_FOLDER}
    )


def _check_names(clients: Sequence[str], known: Sequence[str], option: str) -> None:
    # Folders whose names differ only in case are one folder on some systems.
    taken = {name.casefold(): name for name in known}
    for name in clients:
        if not is_name(name):
            raise SettingsError(f"{option}: {name!r} cannot be used: {NAME_RULE}")
        if name.casefold() in (AUTHORITY_FOLDER, SERVER_FOLDER):
            raise SettingsError(f"{option}: the name '{name}' is reserved")
        if (other := taken.setdefault(name.casefold(), name)) != name:
            raise SettingsError(f"{option}: '{name}' and '{other}' differ only in case")


def _address(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        if not re.fullmatch(r"(\*\.)?[\w-]{1,63}(\.[\w-]{1,63})*", host, re.ASCII):
            raise SettingsError(
                f"--hosts: {host!r} is no host name or address. Leave out the port."
            ) from None
        return x509.DNSName(host.lower())


def _addresses_in(server: Path) -> set[x509.GeneralName]:
    if not (server / CERTIFICATE).exists():
        return set()
    return set(_certificate(server).extensions.get_extension_for_class(x509.SubjectAlternativeName).value)


def _certificate(folder: Path) -> x509.Certificate:
    try:
        return read_certificates(folder / CERTIFICATE)[0]
    except InputError:
        raise InputError(f"{folder / CERTIFICATE} is damaged. Delete it to have it issued again.") from None


def _public_key(folder: Path) -> Any:
    return _certificate(folder).public_key()


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


class _Signer(NamedTuple):
    credentials: Credentials
    key: Any


def _read_signer(folder: Path) -> _Signer:
    credentials, key = Credentials.read(folder), read_key(folder / KEY)
    extensions = (each.value for each in credentials.chain[0].extensions)
    if not any(isinstance(each, x509.BasicConstraints) and each.ca for each in extensions):
        raise InputError(f"{folder / CERTIFICATE} is not the certificate of an authority, so it cannot sign")
    if not isinstance(key.public_key(), PublicKey):
        raise InputError(f"{folder / KEY} must be an ECDSA or RSA key")
    return _Signer(credentials, key)


def _new_key(folder: Path) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP256R1())
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _write_private(folder / KEY, key_to_pem(key))
    return key


def _certify(
    folder: Path,
    name: str,
    signer: _Signer | None,
    days: int,
    extensions: Sequence[x509.ExtensionType],
    public: PublicKey | None = None,
) -> Path:
    """Without a signer, this makes the authority. Without a `public` key, it makes the party's key too."""
    now, signs, subject = datetime.now(UTC), signer is None, _subject(name)
    if public is None:
        issuer_key = _new_key(folder)
        public = issuer_key.public_key()
    elif (folder / KEY).exists() and read_key(folder / KEY).public_key() != public:
        (folder / KEY).unlink()  # or a copy of this folder would overwrite the site's own key
    issuer, identifier = subject, x509.SubjectKeyIdentifier.from_public_key(public)
    issuers = [identifier]
    if signer is not None:
        above, issuer_key = signer.credentials.chain[0], signer.key
        issuer = above.subject
        issuers = [e.value for e in above.extensions if isinstance(e.value, x509.SubjectKeyIdentifier)]
    builder = x509.CertificateBuilder(
        issuer, subject, public, x509.random_serial_number(), now - CLOCK_SKEW, now + timedelta(days)
    )
    unused = ("content_commitment", "key_encipherment", "data_encipherment", "key_agreement")
    uses = dict.fromkeys((*unused, "encipher_only", "decipher_only"), False)
    for critical in (
        x509.BasicConstraints(ca=signs, path_length=0 if signs else None),
        x509.KeyUsage(digital_signature=True, key_cert_sign=signs, crl_sign=signs, **uses),
    ):
        builder = builder.add_extension(critical, critical=True)
    for extension in (
        identifier,
        *map(x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier, issuers),
        *extensions,
    ):
        builder = builder.add_extension(extension, critical=False)
    own = to_pem([builder.sign(issuer_key, hashes.SHA256())])
    chain = signer.credentials.chain if signer else ()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _write_private(folder / AUTHORITY, signer.credentials.authority if signer else own)
    _write_private(folder / CERTIFICATE, own + to_pem(chain[:-1]))  # last: it marks the folder as whole
    return folder


def _write_private(path: Path, content: bytes) -> None:
    """Readable by its owner alone from the first byte, and whole whenever a running server reads it."""
    with replacing(path) as partial:
        partial.touch(mode=0o600)
        partial.write_bytes(content)
