"""A federation's certificate authority, and the folders that it issues."""

from __future__ import annotations

import ipaddress
import re
import secrets
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from fedopt.core.errors import InputError, SettingsError, suggest
from fedopt.core.files import replacing
from fedopt.transport.addresses import NAME_RULE, is_name
from fedopt.transport.credentials import AUTHORITY, CERTIFICATE, KEY, ROSTER, Credentials
from fedopt_server.roster import Entries, fingerprint, read_roster, roster_text

AUTHORITY_FOLDER, SERVER_FOLDER = "authority", "server"
REMOVED = "removed.txt"  # in the authority's folder: certificates that are never admitted again
AUTHORITY_DAYS = 3650
CLOCK_SKEW = timedelta(days=1)

Signer = tuple[x509.Certificate, ec.EllipticCurvePrivateKey]


def issue(
    out: Path, hosts: Sequence[str], clients: Sequence[str], days: int = 730, remove: Sequence[str] = ()
) -> list[Path]:
    """Make whatever credentials `out` lacks, and return the folders that were written.

    Args:
        out: holds a folder for each party, and the authority's.
        hosts: the server's names and addresses. Its certificate is replaced if it has others.
        clients: the names to add. A certificate that exists is replaced only if it was removed.
        days: how long new certificates last.
        remove: the names to take off the roster.
    """
    server, authority = out / SERVER_FOLDER, out / AUTHORITY_FOLDER
    addresses = list(map(_address, dict.fromkeys(hosts)))
    roster, removed = _rosters(out, clients)
    for name in remove:
        if name not in roster | removed:
            raise SettingsError(
                f"--remove: the roster in {out} has no client {name!r}. {suggest(name, roster)}"
            )
        if name in roster:
            removed[name] = roster.pop(name)
    if not (addresses or roster or removed or (server / CERTIFICATE).exists()):
        raise SettingsError("--hosts: name every host name and address by which clients reach the server")
    _check_names(clients, list(roster))
    written = []
    if not (authority / CERTIFICATE).exists():
        if any(out.glob(f"*/{CERTIFICATE}")):
            raise InputError(f"{out} holds credentials but no {AUTHORITY_FOLDER}/ to sign more. Put it back.")
        name = f"fedopt authority {secrets.token_hex(4)}"
        written.append(_certify(authority, name, None, AUTHORITY_DAYS, []))
    signer = _read_signer(authority)
    if addresses and set(addresses) != _addresses_in(server):
        purpose = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        written.append(
            _certify(server, "server", signer, days, [purpose, x509.SubjectAlternativeName(addresses)])
        )
    for name in clients:
        held = fingerprint(_certificate(out / name)) if (out / name / CERTIFICATE).exists() else None
        if held is None or (name in removed and removed[name] in (None, held)):
            purpose = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
            written.append(_certify(out / name, name, signer, days, [purpose]))
        roster[name] = fingerprint(_certificate(out / name))
        removed.pop(name, None)
    server.mkdir(mode=0o700, exist_ok=True)
    for path, entries in (
        (server / ROSTER, roster),
        (authority / REMOVED, removed),
        (authority / ROSTER, roster),
    ):
        _write_private(path, roster_text(entries).encode())
    return written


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


def _check_names(clients: Sequence[str], known: Sequence[str]) -> None:
    # Folders whose names differ only in case are one folder on some systems.
    taken = {name.casefold(): name for name in known}
    for name in clients:
        if not is_name(name):
            raise SettingsError(f"--clients: {name!r} cannot be used: {NAME_RULE}")
        if name.casefold() in (AUTHORITY_FOLDER, SERVER_FOLDER):
            raise SettingsError(f"--clients: the name '{name}' is reserved")
        if (other := taken.setdefault(name.casefold(), name)) != name:
            raise SettingsError(f"--clients: '{name}' and '{other}' differ only in case")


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
        return x509.load_pem_x509_certificate((folder / CERTIFICATE).read_bytes())
    except ValueError:
        raise InputError(f"{folder / CERTIFICATE} is damaged. Delete it to have it issued again.") from None


def _read_signer(folder: Path) -> Signer:
    key = serialization.load_pem_private_key(Credentials.read(folder).key, None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(f"{folder} was not made by `fedopt certs`")
    return _certificate(folder), key


def _certify(
    folder: Path, name: str, signer: Signer | None, days: int, extensions: Sequence[x509.ExtensionType]
) -> Path:
    """Without a signer, this makes the authority."""
    key, now, signs = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC), signer is None
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    issuer, issuer_key = (signer[0].subject, signer[1]) if signer else (subject, key)
    builder = x509.CertificateBuilder(
        issuer,
        subject,
        key.public_key(),
        x509.random_serial_number(),
        now - CLOCK_SKEW,
        now + timedelta(days),
    )
    unused = ("content_commitment", "key_encipherment", "data_encipherment", "key_agreement")
    uses = dict.fromkeys((*unused, "encipher_only", "decipher_only"), False)
    for critical in (
        x509.BasicConstraints(ca=signs, path_length=0 if signs else None),
        x509.KeyUsage(digital_signature=True, key_cert_sign=signs, crl_sign=signs, **uses),
    ):
        builder = builder.add_extension(critical, critical=True)
    for extension in (
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()),
        *extensions,
    ):
        builder = builder.add_extension(extension, critical=False)
    certificate, pem = builder.sign(issuer_key, hashes.SHA256()), serialization.Encoding.PEM
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _write_private(
        folder / KEY, key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    _write_private(folder / AUTHORITY, (signer[0] if signer else certificate).public_bytes(pem))
    _write_private(folder / CERTIFICATE, certificate.public_bytes(pem))  # last: it marks the folder as whole
    return folder


def _write_private(path: Path, content: bytes) -> None:
    """Readable by its owner alone from the first byte, and whole whenever a running server reads it."""
    with replacing(path) as partial:
        partial.touch(mode=0o600)
        partial.write_bytes(content)
