"""A client's credentials, which may be renewed while it runs."""

from __future__ import annotations

from contextlib import suppress
from datetime import UTC, datetime

from fedopt.core.errors import InputError
from fedopt.transport.credentials import Credentials


class RenewableCredentials:
    def __init__(self, credentials: Credentials) -> None:
        credentials.require_purpose("client")
        self.current = credentials
        self._stamp: object = None

    @property
    def expired(self) -> bool:
        return self.current.expires < datetime.now(UTC)

    def refresh(self) -> Credentials:
        """The folder's files as they now are. Unusable ones raise only once the old ones have expired."""
        folder, stamp = self.current.folder, None
        with suppress(OSError):
            stamp = sorted((file.name, file.stat().st_mtime_ns) for file in folder.iterdir())
        if stamp != self._stamp or self.expired:
            try:
                self.current, self._stamp = Credentials.read(folder), stamp
            except InputError:
                if self.expired:
                    raise
        return self.current
