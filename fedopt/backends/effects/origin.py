"""Whose code a file holds."""

import functools
import site
import sys
import sysconfig
from pathlib import Path
from typing import Literal

Origin = Literal["user", "package", "standard"]

# These keep no state that users change, or only what `seeds` looks after.
TRUSTED = frozenset({"torch", "numpy", "fedopt", "pydantic"})
_PACKAGES = (*site.getsitepackages(), site.getusersitepackages())


@functools.lru_cache(maxsize=4096)
def origin(module: str | None) -> Origin:
    """`standard` is Python's own library and the trusted ones, and `package` anything else installed."""
    root = (module or "builtins").partition(".")[0]
    file = str(getattr(sys.modules.get(module or ""), "__file__", None) or "")
    if root in TRUSTED or root in sys.builtin_module_names:
        return "standard"
    if file.startswith(_PACKAGES):
        return "package"
    in_library = file and Path(file).is_relative_to(sysconfig.get_path("stdlib"))
    return "standard" if in_library else "user"
