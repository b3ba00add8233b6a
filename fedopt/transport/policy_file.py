"""A site's policy file, which may be edited while its client runs."""

from __future__ import annotations

import logging
from pathlib import Path

from fedopt.config.files import LARGEST_FILE
from fedopt.core.errors import SettingsError
from fedopt.data.rules import PolicyRefusal
from fedopt.transport.policy import Policy

log = logging.getLogger(__name__)


class PolicyFile:
    def __init__(self, path: Path) -> None:
        self._path, self._file = path, path.expanduser().absolute()
        self._once = not self._file.is_file()  # a pipe would be empty the second time
        self._applied = self._seen = self._read()
        self._policy: Policy | str = self._parse()
        if isinstance(self._policy, str):
            raise SettingsError(self._policy)

    @property
    def policy(self) -> Policy:
        """While the file is faulty, the site refuses everything."""
        if isinstance(self._policy, str):
            raise PolicyRefusal("its policy cannot be read", self._policy)
        return self._policy

    def edited(self) -> bool:
        """Whether the file holds something that `refresh` has yet to take in."""
        return self._content() != self._applied

    def refresh(self) -> bool:
        """Whether the policy has changed. An edit counts once two calls have seen it, and so is whole."""
        before, self._seen = self._seen, self._content()
        if self._seen == self._applied or self._seen != before:
            return False
        former, self._applied = self._policy, self._seen
        # More likely a failed save than a wish to allow everything.
        self._policy = self._parse() if self._applied else f"{self._path} has become empty"
        if isinstance(self._policy, str):
            log.warning("%s. Until it is mended, this site refuses every study.", self._policy)
        elif self._policy != former:
            log.info("the policy in %s has changed", self._path)
        return self._policy != former

    def _content(self) -> bytes | str:
        return self._applied if self._once else self._read()

    def _read(self) -> bytes | str:
        """The file's content, or why it cannot be had."""
        try:
            with self._file.open("rb") as file:
                content = file.read(LARGEST_FILE + 1)
        except OSError as error:
            return f"cannot read the policy {self._path}: {error.strerror}"
        return content if len(content) <= LARGEST_FILE else f"{self._path} is too large for a policy"

    def _parse(self) -> Policy | str:
        try:
            content = self._applied
            return content if isinstance(content, str) else Policy.read(content, str(self._path))
        except SettingsError as error:
            return str(error)
