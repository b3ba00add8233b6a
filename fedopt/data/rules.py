"""The part of a site's policy that its data source enforces: columns, labels and the fewest examples."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedopt.data.sites import Misfit

POLICY = "policy"  # the key of the rules among a site's own `data` settings


class PolicyRefusal(Misfit):
    """The site's policy forbids the study. The server is told `reason`, and only the site sees `detail`."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"this site refuses the study: {reason}{f'. {detail}' if detail else ''}", reason)


@dataclass(frozen=True)
class DataRules:
    allow: tuple[str, ...] | None = None  # None: any column that is not denied
    deny: tuple[str, ...] = ()
    labels: tuple[str, ...] | None = None  # None: any column that may be used
    min_examples: int = 0

    @classmethod
    def among(cls, own: Mapping[str, Any] | None) -> DataRules:
        rules = (own or {}).get(POLICY)
        return rules if isinstance(rules, cls) else cls()

    @property
    def limits_columns(self) -> bool:
        return self.allow is not None or bool(self.deny)

    def require_examples(self, count: int) -> None:
        if count < self.min_examples:
            raise PolicyRefusal(
                f"its policy needs at least {self.min_examples} examples, and the study would use fewer",
                f"It would use {count}",
            )
