"""Opens what a site gives as its data: a path, a function, a DataFrame or a Dataset."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from fedopt.core.errors import InputError, describe
from fedopt.core.usercode import load_function
from fedopt.data.sites import Misfit, Site, SiteSource

KINDS = {"table": "a DataFrame", "python": "a Dataset or arrays"}  # what a source takes from Python


def open_own_site(
    source: SiteSource, given: Any, name: str, seed: int, own: Mapping[str, Any] | None = None
) -> Site:
    """`source.open_site` for any kind of `given`.

    Args:
        source: the study's `data`.
        given: a path, a DataFrame or a Dataset; or a function that returns one, also as `FILE.py:FUNCTION`.
        name: the site's name.
        seed: the study's seed.
        own: the `data` settings that the site set itself.
    """
    if isinstance(given, str) and ".py:" in given:
        given = load_function(given)
    if callable(given) and not isinstance(given, Iterable):  # graphs and their loaders can be called too
        given = _result_of(given)
    if isinstance(given, str | PathLike):
        given, kind, fits = Path(given), "files", source.name != "python"
    else:
        suited = "table" if hasattr(given, "columns") else "python"
        kind, fits = KINDS[suited], source.name == suited
    if not fits:
        needed = " or ".join(
            filter(None, ["" if source.name == "python" else "files", KINDS.get(source.name)])
        )
        reason = f"this study has data={source.name}, which takes {needed}, and the site gives {kind}"
        advice = "data=python takes a Dataset, and data=table a DataFrame"
        raise Misfit(f"{reason}. On the server, {advice}.", f"{reason}; {advice}")
    return source.open_site(given, name, seed, own)


def _result_of(function: Any) -> Any:
    title = getattr(function, "__name__", type(function).__name__)
    try:
        data = function()
    except (Exception, SystemExit) as error:  # its text may quote a query or a password, so it stays here
        raise InputError(f"the data function {title} failed: {describe(error)}") from error
    if data is None:
        raise InputError(f"the data function {title} returned None. Return a DataFrame or a Dataset.")
    return data
