"""Who may join: a text file in the server's credentials, which may be edited while the server runs."""

from __future__ import annotations

import hashlib
import logging
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.types import PublicKeyTypes

from fedopt.core.errors import InputError
from fedopt.transport.addresses import NAME_RULE, is_name, listed
from fedopt.transport.credentials import ROSTER, expiry_notice, read_secret

log = logging.getLogger(__name__)

HEADER = (
    "# fedopt roster, format 1. One client a line: its name, then the SHA-256 of its certificate or key.\n"
)

Entries = dict[str, str | None]  # a fingerprint by name; None admits any certificate in that name


class Roster:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stamp = self._stamp_now()
        self.entries = read_roster(folder)
        self._noticed: set[tuple[str, str]] = set()
        if not self.entries:
            raise InputError(f"{folder / ROSTER} names no client. Add some with `fedopt certs --clients`.")

    def edited(self) -> bool:
        return self._stamp_now() != self._stamp

    def refresh(self) -> None:
        self._stamp = self._stamp_now()
        try:
            self.entries = read_roster(self._folder)
        except InputError as error:
            log.warning("%s; the roster stays as it was", error)
        else:
            log.info("the roster now admits %s", listed(self.entries) or "nobody")

    def refusal(self, name: str, certificate: x509.Certificate) -> str | None:
        """Why a client may not join or stay, if so. A certificate near its end is logged, once a day."""
        if name not in self.entries or not is_pinned(self.entries[name], certificate):
            return f"this certificate of {name} is not on the server's roster"
        if (end := certificate.not_valid_after_utc) < datetime.now(UTC):
            return f"the certificate of {name} has expired, on {end:%F %R} UTC"
        if (notice := expiry_notice(certificate)) and (name, notice) not in self._noticed:
            self._noticed.add((name, notice))
            log.warning("the certificate of client %s %s", name, notice)
        return None

    def _stamp_now(self) -> tuple[int, int] | None:
        try:
            status = (self._folder / ROSTER).stat()
        except OSError:
            return None
        return status.st_mtime_ns, status.st_size


def fingerprint(certificate: x509.Certificate) -> str:
    return certificate.fingerprint(hashes.SHA256()).hex()


def key_fingerprint(key: PublicKeyTypes) -> str:
    encoded = key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(encoded).hexdigest()


def is_pinned(pin: str | None, certificate: x509.Certificate) -> bool:
    """A key's pin outlasts the renewal of its certificate."""
    return pin in (None, fingerprint(certificate)) or pin == key_fingerprint(certificate.public_key())


def read_roster(folder: Path, file: str = ROSTER) -> Entries:
    path, entries = folder / file, {}
    for number, line in enumerate(read_secret(path).decode("utf-8-sig", "replace").splitlines(), 1):
        if entry := line.partition("#")[0].strip():
            *words, last = entry.rsplit(maxsplit=1)
            pin = last.replace(":", "").lower()  # openssl prints colons
            name, pinned = (words[0], pin) if words and re.fullmatch(r"\w{64}", pin) else (entry, None)
            if not is_name(name):
                raise InputError(f"{path}, line {number}: {name!r:.80} is no client: {NAME_RULE}")
            entries[name] = pinned
    return entries


def roster_text(entries: Mapping[str, str | None]) -> str:
    return HEADER + "".join(f"{name} {pinned or ''}".rstrip() + "\n" for name, pinned in entries.items())
