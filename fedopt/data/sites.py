"""The contract of data that lies at sites, which agree on a description before round 1."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from fedopt.data.description import Description
from fedopt.data.examples import Examples
from fedopt.data.source import Source

Summary = dict[str, Any]  # JSON values


class Site(Protocol):
    """One party's own data."""

    def summary(self) -> Summary:
        """All that leaves the site. It is not asked for when the config declares the description."""

    def examples(self, description: Description) -> tuple[Examples, Examples | None]:
        """Training and local test examples. Raises InputError if the site does not fit."""


class SiteSource(Source):
    """A source that `fedopt client --data PATH` can read.

    Simulated on a folder of sites, clients are numbered in the order of their sorted names, as a
    server numbers its roster, and the description is the one that `agree` gives.
    """

    def open_site(self, path: Path, name: str, seed: int, own: Mapping[str, Any] | None = None) -> Site:
        """Reads `path` alone, never a path in these settings: a client got them from the server."""
        raise NotImplementedError

    def declared(self) -> Description | None:
        """The description, if the settings give all of it."""
        return None

    def check_summary(self, site: str, summary: Summary) -> None:
        """Raise InputError if a summary, which came over the network, is malformed or cannot fit."""
        raise NotImplementedError

    def agree(self, summaries: Mapping[str, Summary]) -> Description:
        """Raises InputError, naming the site, if one does not fit the others."""
        raise NotImplementedError

    def server_test(self, description: Description) -> Examples | None:
        """The test data that the server itself holds."""
        return None
