"""Which columns a deployed site lets a run use. Only its own settings allow more, never the server's."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from fedopt.data.rules import DataRules
from fedopt.data.sources.table import disclosure
from fedopt.data.sources.table.column_rules import (
    APPROVING_SETTINGS,
    ColumnRules,
    own_columns,
    own_person_column,
)
from fedopt.data.sources.table.normalize import name_key
from fedopt.data.sources.table.sheet import Sheet

log = logging.getLogger(__name__)


class Consent:
    def __init__(self, sheet: Sheet, own: Mapping[str, Any] | None) -> None:
        """`sheet` is the whole file, before rows are dropped. `own` is None in a simulation."""
        self._sheet, self.deployed, settings = sheet, own is not None, sheet.request.settings
        self.person = None  # the column by which the site counts people, whatever the server says
        self._rules = DataRules.among(own)
        self._columns = ColumnRules(self._rules, settings)
        self.withholds = self._rules.limits_columns
        if own is None:
            self._approved = {
                key for key, declared in settings.declarations.items() if declared == "category"
            }
            return
        self._approved = own_columns(own, *APPROVING_SETTINGS)
        self._ignored = own_columns(own, "ignore")
        if settings.names and "names" not in own and len(sheet):
            for key in sheet.names:
                if disclosure.mentions_identifier(str(sheet.cells(key)[0])):
                    problem = "it does not allow other names for its columns"
                    raise sheet.request.error(f"{problem}. If it has no header, --set data.names", problem)
        # `group` decides which rows the test metrics cover, so it too can disclose a column.
        picks = settings.group and name_key(settings.group) in self._ignored - own_columns(own, "group")
        group = settings.group if picks and not disclosure.may_name_people(settings.group or "") else None
        self.require(name for name in (settings.label, settings.weight, settings.split_column, group) if name)
        if "group" not in own:
            self.person = own_person_column(sheet, own)

    def approves(self, name: str) -> bool:
        return name_key(name) in self._approved

    def hides(self, name: str) -> bool:
        """Whether the site's policy withholds the column, so that not even its name may be sent."""
        return not self._columns.permits(name)

    def require_label(self, name: str) -> None:
        self._columns.require_label(name)
        self.require([name])

    def require_rows(self, count: int) -> None:
        self._rules.require_examples(count)

    def require(self, names: Iterable[str]) -> None:
        names = list(names)
        for name in names:  # first, so that the reason does not depend on what the table has
            self._columns.require(name)
        for name in filter(self._forbids, names):
            problem = f"it does not allow the use of the column {name!r}"
            reason = "this site lists it under data.ignore"
            if name_key(name) not in self._ignored:
                reason = f"it is named like an identifier. To allow it, {self._remedy(name)}"
            raise self._sheet.request.error(f"{problem}: {reason}", problem)

    def may_describe(self, name: str, most: int) -> bool:
        """Whether a summary may describe the column. Unless approved, it may have `most` values (0: any)."""
        forbidden = self._forbids(name)
        if not forbidden and (
            not self.deployed or self.approves(name) or not 0 < most < self._sheet.column(name).distinct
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
            self.hides(name)
            or name_key(name) in self._ignored
            or (not self.approves(name) and disclosure.named_as_identifier(self._sheet.column(name)))
        )

    def _remedy(self, name: str) -> str:
        roles = self._sheet.request.settings.roles
        setting = next((role for role in roles if name_key(roles[role]) == name_key(name)), "categorical")
        return f"start this client with --set 'data.{setting}={name}'"
