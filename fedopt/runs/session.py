"""Plays an engine's rounds to the end, and leaves a folder that can be resumed however it stops."""

from __future__ import annotations

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from fedopt.config.schema import Config
from fedopt.data.description import Description
from fedopt.engine.rounds import Engine
from fedopt.errors import DivergedError, RunError
from fedopt.runs import display
from fedopt.runs.folder import MODEL, RunFolder
from fedopt.trackers.base import Callback


@dataclass(frozen=True)
class Result:
    model: nn.Module  # in evaluation mode
    history: list[dict[str, Any]]  # the rows of metrics.jsonl
    config: Config
    description: Description
    folder: Path | None


class Session:
    """Making one starts or resumes the folder, so the engine then stands at its last checkpoint."""

    def __init__(self, engine: Engine, folder: RunFolder | None, facts: Mapping[str, Any]) -> None:
        self.engine, self.folder = engine, folder
        self.history: list[dict[str, Any]] = []
        if folder is not None:
            engine.conduct.attach(folder.path)
            if engine.conduct.checkpoints_executor:
                engine.executor.use_folder(folder.path)
            state, self.history = folder.begin(
                engine.problem, {"clients": engine.executor.population, **facts}
            )
            if state is not None:
                engine.restore(state)
        self._good = engine.model.published
        self._checkpointed_at = time.monotonic()

    def run(self, callbacks: Sequence[Callback] = (), progress: bool = False) -> Result:
        engine, config = self.engine, self.engine.problem.config
        path = self.folder.path if self.folder else None
        try:
            with ExitStack() as stack:
                callbacks = [
                    *callbacks,
                    *(stack.enter_context(t.open(path, engine.round + 1)) for t in config.trackers),
                ]
                if progress:
                    _say(
                        display.summary(engine)
                        + (f"\nresuming after round {engine.round}" if engine.round else "")
                    )
                    callbacks.append(stack.enter_context(display.progress_bar(engine.round, config.rounds)))
                while not engine.finished:
                    self._play_round()
                    for callback in callbacks:
                        callback(self.history[-1])
        except RunError as error:
            raise self._explained(error) from error.__cause__
        except KeyboardInterrupt:
            if progress:
                _say(f"Stopped after round {len(self.history)}.{self._where()}")
            raise
        finally:
            model = engine.problem.module_with(self._good).eval()
            self._save(model)
        if progress:
            kept = f"\nThe model is in {path / MODEL}" if path else ""
            _say(f"Done after {engine.round} rounds: {display.headline(self.history[-1])}{kept}")
        return Result(model, self.history, config, engine.problem.description, path)

    def _play_round(self) -> None:
        engine, folder = self.engine, self.folder
        with _interrupts_held(lambda: not engine.consistent or engine.round > len(self.history)):
            record = engine.play_round()
            self._good = engine.model.published
            if folder is not None:
                folder.append(record.row, record.clients)
            self.history.append(record.row)
        pause = engine.problem.config.checkpoint_seconds
        due = pause == 0 or time.monotonic() - self._checkpointed_at >= pause
        if folder is not None and due and not engine.finished and (pause == 0 or not folder.busy):
            folder.checkpoint(engine.state())
            self._checkpointed_at = time.monotonic()

    def _save(self, model: nn.Module) -> None:
        if self.folder is None:
            return
        with _interrupts_held(lambda: True):
            if self.engine.consistent and self.engine.round == len(self.history):
                self.folder.checkpoint(self.engine.state())
            self.folder.save_model(model)
            self.folder.wait()

    def _explained(self, error: RunError) -> RunError:
        number = len(self.history) + 1
        if not isinstance(error, DivergedError):
            return type(error)(f"round {number} failed: {error}.{self._where()}")
        kept = f" The model of round {number - 1} is in {self.folder.path / MODEL}" if self.folder else ""
        return DivergedError(
            f"the run diverged in round {number}: {error}. "
            f"Lower client.optimizer.lr or server.optimizer.lr, or set client.clip.{kept}"
        )

    def _where(self) -> str:
        return (
            f" The model so far is in {self.folder.path / MODEL}; --resume carries on." if self.folder else ""
        )


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def _interrupts_held(delicate: Callable[[], bool]) -> Iterator[None]:
    """Ctrl-C waits for the end of the block if it comes while `delicate()`. A second one does not wait."""
    if threading.current_thread() is not threading.main_thread() or (
        signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    ):
        yield
        return
    held: list[int] = []

    def interrupt(number: int, _: object) -> None:
        if held or not delicate():
            raise KeyboardInterrupt
        held.append(number)

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if held:
        raise KeyboardInterrupt
