"""Who may join: a text file in the server's credentials, which may be edited while the server runs."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes

from fedopt.core.errors import InputError
from fedopt.transport.addresses import NAME_RULE, is_name, listed
from fedopt.transport.credentials import ROSTER, read_secret

log = logging.getLogger(__name__)

HEADER = "# fedopt roster, format 1. One client a line: its name, then the SHA-256 of its certificate.\n"

Entries = dict[str, str | None]  # a fingerprint by name; None admits any certificate in that name


class Roster:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stamp = self._stamp_now()
        self.entries = read_roster(folder)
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

    def admits(self, name: str, certificate: str | None) -> bool:
        return name in self.entries and self.entries[name] in (None, certificate)

    def _stamp_now(self) -> tuple[int, int] | None:
        try:
            status = (self._folder / ROSTER).stat()
        except OSError:
            return None
        return status.st_mtime_ns, status.st_size


def fingerprint(certificate: x509.Certificate) -> str:
    return certificate.fingerprint(hashes.SHA256()).hex()


def read_roster(folder: Path, file: str = ROSTER) -> Entries:
    path, entries = folder / file, {}
    for number, line in enumerate(read_secret(path).decode("utf-8-sig", "replace").splitlines(), 1):
        if entry := line.partition("#")[0].strip():
            *words, last = entry.rsplit(maxsplit=1)
            name, pinned = (
                (words[0], last.lower()) if words and re.fullmatch(r"\w{64}", last) else (entry, None)
            )
            if not is_name(name):
                raise InputError(f"{path}, line {number}: {name!r:.80} is no client: {NAME_RULE}")
            entries[name] = pinned
    return entries


def roster_text(entries: Mapping[str, str | None]) -> str:
    return HEADER + "".join(f"{name} {pinned or ''}".rstrip() + "\n" for name, pinned in entries.items())
