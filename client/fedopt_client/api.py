"""`fedopt.join`, which `fedopt client` calls too."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from fedopt.core.errors import InputError, SettingsError
from fedopt.core.usercode import load_file
from fedopt.transport.credentials import Credentials
from fedopt.transport.policy import Policy
from fedopt.transport.policy_file import PolicyFile
from fedopt.transport.settings import ClientOptions, as_data, merge_overrides
from fedopt.transport.stream import new_event_loop
from fedopt.transport.study import StudyMismatch
from fedopt_client.client import Client

T = TypeVar("T")
AnyPath = str | os.PathLike[str]


def join(
    server: str,
    name: str,
    *,
    credentials: AnyPath | None = None,
    insecure: bool = False,
    data: Any = None,
    partition: int | None = None,
    model: Any = None,
    loss: Any = None,
    metrics: Sequence[str] = (),
    plugins: Sequence[AnyPath] = (),
    settings: Mapping[str, Any] | None = None,
    policy: AnyPath | Mapping[str, Any] | None = None,
    stay: bool = False,
    dry_run: bool = False,
    device: str = "auto",
    state: AnyPath | None = None,
    audit: AnyPath | None = None,
    new_study: bool = False,
    save: AnyPath | None = None,
    patience: float = 600,
) -> str | None:
    """Hold one site's data and work for a server, as `fedopt client` does. Returns when the study ends.

    Args:
        server: HOST:PORT.
        name: this client's name, the one in its certificate.
        credentials: its folder from `fedopt certs`.
        insecure: speak plaintext instead.
        data: the site's own data: a path, a DataFrame, a Dataset, or a function that returns one of these.
            The function, which may be named as FILE.py:FUNCTION, is called anew for each study.
        partition: or else its share of the config's data, from 0.
        model: the site's copy of the server's own model: a module, a function or FILE.py:FUNCTION.
        loss: likewise for the loss.
        metrics: its copies of the server's own metrics, each FILE.py:FUNCTION or KEY=FILE.py:FUNCTION.
        plugins: the site's copies of the server's plugins.
        settings: the site's own settings by dotted path, as for `--set`.
        policy: what a study may ask, as a YAML file or a mapping.
        stay: serve one study after another, until interrupted. It needs a policy.
        dry_run: send nothing, and return a report of what the study would take.
        device: `auto`, or a torch device.
        state: where state between rounds is kept.
        audit: the audit log. By default NAME-audit.jsonl in `state`.
        new_study: leave the unfinished study that `state` remembers.
        save: a file for the final model.
        patience: seconds to keep trying while the server is away.
    """
    tls = Credentials.chosen(_path(credentials), insecure)
    if data is None and partition is None:
        raise SettingsError("give --data PATH, or --partition INDEX for a share of a built-in data set")
    if stay and policy is None:
        raise SettingsError("--stay: a client that serves any study that comes needs a --policy")
    file = None if policy is None or isinstance(policy, Mapping) else PolicyFile(Path(policy))
    rules = Policy.read(policy if isinstance(policy, Mapping) else {}, "policy")
    for plugin in [plugins] if isinstance(plugins, str | os.PathLike) else plugins:
        load_file(Path(plugin))
    overrides = merge_overrides((settings or {}).items())
    options = ClientOptions(as_data(data), partition, model, loss, device, overrides, rules, metrics)
    options.check()
    client = Client(
        server,
        name,
        tls,
        options,
        _path(state),
        patience,
        None if dry_run else _path(save),
        new_study,
        policy=file,
        stay=stay,
        audit=_path(audit),
        alone=threading.active_count() == 1,
    )
    try:
        return _run(client.dry_run() if dry_run else client.run())
    except StudyMismatch as error:
        raise InputError(f"{error}. To take part in that, start the client with --new-study.") from None


def _path(given: AnyPath | None) -> Path | None:
    return None if given is None else Path(given)


def _run(work: Coroutine[Any, Any, T]) -> T:
    """On a thread of its own, since the caller's may have an event loop, as a notebook's does."""
    runner = asyncio.Runner(loop_factory=new_event_loop)
    loop = runner.get_loop()
    task = loop.create_task(work)
    with ThreadPoolExecutor(1, "fedopt-network") as thread:
        try:
            return thread.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)
            thread.submit(runner.close)
