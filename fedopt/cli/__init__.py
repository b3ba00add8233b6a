"""The `fedopt` command. Commands import what they need when they run, so that `--help` is quick."""

import gc
import pkgutil
import signal
import sys
from importlib import import_module

from fedopt.cli.interrupts import INTERRUPTED, importing


def main() -> None:
    # A supervisor's stop is as clean as Ctrl-C, also where a shell started us with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    if hasattr(signal, "SIGCHLD"):  # ignored, it would keep us from learning how a worker ended
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    gc.set_threshold(100_000)  # collections take a fifth of torch's import at the default
    with importing():
        from fedopt.cli import commands
        from fedopt.cli.app import log_to_standard_error, run_command

        for command in pkgutil.iter_modules(commands.__path__, f"{commands.__name__}."):
            import_module(command.name)
    log_to_standard_error()
    try:
        run_command()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
