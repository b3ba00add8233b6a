"""What a deployed site allows. The server chooses the settings, so only the site's own can widen it."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from fedopt.data.sources.table import disclosure
from fedopt.data.sources.table.rows import person_column
from fedopt.data.sources.table.sheet import Sheet
from fedopt.data.sources.table.words import name_key

log = logging.getLogger(__name__)


class Consent:
    def __init__(self, sheet: Sheet, own: Mapping[str, Any] | None) -> None:
        """`sheet` has every row, so that leaving some out hides no values. A simulation has no `own`."""
        self._sheet, self.deployed, settings = sheet, own is not None, sheet.request.settings
        self.person = None  # the column by which the site counts people, whatever the server says
        if own is None:
            self._vouched = {key for key, said in settings.declarations.items() if said == "category"}
            return
        self._vouched = _named(own, "categorical", "features", "label", "weight", "split_column")
        self._ignored = _named(own, "ignore")
        if settings.names and "names" not in own and len(sheet):
            for key in sheet.names:
                if disclosure.mentions_identifier(str(sheet.cells(key)[0])):
                    problem = "it does not allow other names for its columns"
                    raise sheet.request.refusal(f"{problem}. If it has no header, --set data.names", problem)
        # Test figures describe the rows that `group` picks, so it too can give a column away.
        picks = settings.group and name_key(settings.group) in self._ignored - _named(own, "group")
        group = settings.group if picks and not disclosure.may_name_people(settings.group or "") else None
        self.require(name for name in (settings.label, settings.weight, settings.split_column, group) if name)
        if "group" not in own:
            self.person = person_column(sheet, self._vouched)

    def vouches(self, name: str) -> bool:
        return name_key(name) in self._vouched

    def require(self, names: Iterable[str]) -> None:
        for name in filter(self._forbids, names):
            problem = f"it does not allow the use of the column {name!r}"
            reason = "this site lists it under data.ignore"
            if name_key(name) not in self._ignored:
                reason = f"it is named like an identifier. To allow it, {self._remedy(name)}"
            raise self._sheet.request.refusal(f"{problem}: {reason}", problem)

    def describes(self, name: str, most: int) -> bool:
        """Whether a summary may describe the column: unasked, only up to `most` values, or 0 for numbers."""
        forbidden = self._forbids(name)
        if not forbidden and (
            not self.deployed or self.vouches(name) or not 0 < most < self._sheet.column(name).distinct
        ):
            return True
        log.warning(
            "%s: sending nothing of the column %r, which %s. To send it, %s",
            self._sheet.request.origin,
            name,
            "is named like an identifier" if forbidden else f"has over {most} values",
            self._remedy(name),
        )
        return False

    def _forbids(self, name: str) -> bool:
        return self.deployed and (
            name_key(name) in self._ignored
            or (not self.vouches(name) and disclosure.named_as_identifier(self._sheet.column(name)))
        )

    def _remedy(self, name: str) -> str:
        roles = self._sheet.request.settings.roles
        setting = next((role for role in roles if name_key(roles[role]) == name_key(name)), "categorical")
        return f"start this client with --set 'data.{setting}={name}'"


def _named(own: Mapping[str, Any], *settings: str) -> set[str]:
    """The columns that these of a site's settings name, also as in `features.Age`."""
    names = [key.split(".")[1] for key in own if "." in key and key.split(".")[0] in settings]
    for given in filter(None, map(own.get, settings)):
        names += given if isinstance(given, Mapping | list | tuple) else [given]
    return {name_key(str(name)) for name in names}
