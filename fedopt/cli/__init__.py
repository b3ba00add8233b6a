"""The `fedopt` command. Commands import what they need when they run, so that `--help` is quick."""

import gc
import logging
import pkgutil
import signal
import sys
from importlib import import_module

from fedopt.cli import commands
from fedopt.cli.app import app
from fedopt.errors import FedoptError

INTERRUPTED = 130


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because the progress bar replaces sys.stderr while it shows.
        print(self.format(record), file=sys.stderr, flush=True)


def main() -> None:
    gc.set_threshold(100_000)  # collections take a fifth of torch's import at the default
    for command in pkgutil.iter_modules(commands.__path__, f"{commands.__name__}."):
        import_module(command.name)
    for package in ("fedopt", "fedopt_server", "fedopt_client"):
        logger = logging.getLogger(package)
        logger.addHandler(_ToStandardError())
        logger.setLevel(logging.INFO)
        logger.propagate = False
    # A supervisor's stop is as clean as Ctrl-C, also where a shell started us with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        app(prog_name="fedopt")
    except (FedoptError, OSError) as error:
        print(f"fedopt: {error}", file=sys.stderr)
        sys.exit(error.exit_status if isinstance(error, FedoptError) else 1)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
