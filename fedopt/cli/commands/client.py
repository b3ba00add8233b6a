import functools
import gc
import operator
from pathlib import Path
from typing import Annotated

import typer

from fedopt.cli.app import app, import_torch
from fedopt.cli.commands.server import Folder, Insecure, tune_libraries
from fedopt.errors import InputError, SettingsError

CODE = "FILE.py:FUNCTION"


@app.command()
def client(
    server: Annotated[str, typer.Option(metavar="HOST:PORT", help="The server's address.")],
    name: Annotated[str, typer.Option(help="This client's name: the one in its certificate.")],
    credentials: Folder = None,
    insecure: Insecure = False,
    data: Annotated[Path | None, typer.Option(metavar="PATH", help="This site's own data.")] = None,
    partition: Annotated[
        int | None,
        typer.Option(metavar="INDEX", min=0, max=2**31, help="Take this share of the config's data, from 0."),
    ] = None,
    model: Annotated[str | None, typer.Option(metavar=CODE, help="This site's copy of the model.")] = None,
    loss: Annotated[str | None, typer.Option(metavar=CODE, help="This site's copy of the loss.")] = None,
    plugin: Annotated[
        list[Path] | None, typer.Option(metavar="FILE.py", help="This site's copy of a plugin. Repeatable.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Replace one of the server's settings. Repeatable."),
    ] = None,
    device: Annotated[str, typer.Option(metavar="D", help="auto, cpu, cuda, cuda:1 or mps.")] = "auto",
    state: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Where memory between rounds is kept. Default: ~/.local/state/fedopt."
        ),
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the final model here, as safetensors.")
    ] = None,
    patience: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="How long to try while the server is away.")
    ] = 600,
) -> None:
    """Hold one site's data and train for a server, until its run ends."""
    import asyncio

    from fedopt.config.files import read_arguments
    from fedopt.wire.credentials import Credentials

    proof = Credentials.chosen(credentials, insecure)
    if data is None and partition is None:
        raise SettingsError("give --data PATH, or --partition INDEX for a share of a built-in data set")
    if data is not None and not (data := data.expanduser()).exists():
        raise InputError(f"--data: {data} does not exist")
    if wrong := [word for word in settings or [] if "=" not in word]:
        raise SettingsError(f"--set: expected KEY=VALUE, not {wrong[0]!r}")
    overrides = {}
    for word in settings or []:
        key = word.partition("=")[0].strip()
        overrides[key] = functools.reduce(operator.getitem, key.split("."), read_arguments([word]))
    tune_libraries()
    import_torch()

    from fedopt.usercode import load_file
    from fedopt.wire.settings import Own
    from fedopt_client.client import Client

    for file in plugin or []:
        load_file(file)
    own = Own(data, partition, model, loss, device, overrides)
    own.check()
    gc.freeze()
    asyncio.run(Client(server, name, proof, own, state, patience, save and save.expanduser()).run())
