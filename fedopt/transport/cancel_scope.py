"""Ends a call from outside it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class CancelScope:
    def __init__(self) -> None:
        self._timeout: asyncio.Timeout | None = None
        self._error: Exception | None = None

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        self._error = None
        try:
            async with asyncio.timeout(None) as self._timeout:
                yield
        except TimeoutError as error:
            raise self._error or error from None
        finally:
            self._timeout = None

    def cancel(self, error: Exception) -> None:
        """Make the open block raise `error`, wherever it waits. Without one, nothing happens."""
        if self._timeout is not None and self._error is None:
            self._error = error
            self._timeout.reschedule(0)
