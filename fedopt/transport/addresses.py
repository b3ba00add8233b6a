"""The names of parties and the addresses of servers."""

import re
from collections.abc import Collection
from urllib.parse import urlsplit

from fedopt.core.errors import SettingsError

LONGEST_NAME = 64  # bytes; a certificate's common name holds no more
MOST_LISTED = 50
NAME_RULE = f"a name is at most {LONGEST_NAME} letters, digits, dots, hyphens, underscores and inner spaces"


def is_name(text: str) -> bool:
    """Whether it is safe as a folder's name, in a certificate and in a log."""
    return re.fullmatch(r"\w([\w .-]*\w)?", text) is not None and len(text.encode()) <= LONGEST_NAME


def listed(names: Collection[str]) -> str:
    more = f" and {len(names) - MOST_LISTED:,} more" if len(names) > MOST_LISTED else ""
    return ", ".join(list(names)[:MOST_LISTED]) + more


def split_address(address: str, option: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port is not None and parts.netloc == address and "@" not in address:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise SettingsError(
        f"{option}: expected HOST:PORT, such as 127.0.0.1:8443 or [::1]:8443, not {address!r}"
    )
