"""The log lines of a server or a client: time, level and study, as text or JSON."""

from __future__ import annotations

import json
import logging
from dataclasses import dataclass
from datetime import UTC, datetime

from fedopt.core.text import printable, without_controls


@dataclass
class LogContext:
    study: str = ""
    timed: bool = True  # False: lines carry the date alone, as privacy withholds how long rounds take


context = LogContext()  # of the whole process, whose threads all serve one study at a time


def timestamp(timed: bool = True) -> str:
    now = datetime.now(UTC)
    return now.isoformat(timespec="milliseconds").replace("+00:00", "Z") if timed else now.date().isoformat()


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        head = f"{timestamp(context.timed)} {record.levelname:7} {printable(context.study[:8]) or '-':8} "
        return "\n".join(head + line for line in without_controls(super().format(record)).split("\n"))


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": timestamp(context.timed), "level": record.levelname, "study": context.study or None}
        return json.dumps(line | {"message": super().format(record)})
