"""Whom a study invites, who has called, and who cannot take part."""

from __future__ import annotations

from collections.abc import Collection

from fedopt.config.deployment import DeploymentSettings
from fedopt.core.errors import SettingsError, suggest
from fedopt_server.roster import Roster

MOST_REFUSALS = 10_000  # under --insecure, anyone can make up names
MOST_REASONS = 5  # in one message


class Attendance:
    def __init__(self, settings: DeploymentSettings, roster: Roster | None) -> None:
        self._settings, self._roster = settings, roster
        self.called: set[str] = set()  # invited clients, since the server started
        self.refusals: dict[str, str] = {}  # why each client is out, until it gets in
        self.declined: set[str] = set()  # those of them that will not come again
        for name in settings.sites or ():
            if roster is not None and name not in roster.entries:
                hint = suggest(name, roster.entries)
                raise SettingsError(f"deployment.sites: the roster has no client {name!r:.80}. {hint:.600}")

    @property
    def invited(self) -> Collection[str] | None:
        """None if anyone may come."""
        if self._settings.sites is not None:
            return dict.fromkeys(self._settings.sites)
        return self._roster.entries if self._roster else None

    @property
    def admitted(self) -> int | None:
        return None if self.invited is None else len(self.invited)

    @property
    def expected(self) -> int | None:
        return self._settings.clients or self.admitted

    def invites(self, name: str) -> bool:
        return self._settings.sites is None or name in self._settings.sites

    def still_expected(self, expected: int) -> int:
        """`expected`, or fewer if so many have declined that the rest cannot make it up."""
        if not self.declined:
            return expected
        return min(
            expected,
            max(expected, self.admitted or self.expected or 0, len(self.called)) - len(self.declined),
        )

    def refuse(self, name: str, reason: str, final: bool) -> bool:
        """Returns whether that is news."""
        if final and name in self.called:
            self.declined.add(name)
        news = self.refusals.get(name) != reason
        if name in self.refusals or len(self.refusals) < MOST_REFUSALS:
            self.refusals[name] = reason
        return news

    def admit(self, name: str) -> None:
        self.refusals.pop(name, None)
        self.declined.discard(name)

    def reasons(self) -> str:
        """Sentences for the end of a message."""
        refused = sorted(item for item in self.refusals.items() if self.invites(item[0]))
        return "".join(f". Client {name}: {reason.rstrip('.')}" for name, reason in refused[:MOST_REASONS])
