"""The event loop of both ends. A small model's round takes a tenth longer on asyncio's own."""

import sys

if sys.platform == "win32":  # which uvloop does not support
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

__all__ = ["new_event_loop"]
