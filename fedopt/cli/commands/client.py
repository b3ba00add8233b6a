import functools
import gc
import operator
from pathlib import Path
from typing import Annotated

import typer

from fedopt.cli.app import app, import_torch
from fedopt.cli.commands.server import Folder, Insecure, tune_libraries
from fedopt.core.errors import InputError, SettingsError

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
        typer.Option("--set", metavar="KEY=VALUE", help="One of this site's own settings. Repeatable."),
    ] = None,
    device: Annotated[
        str, typer.Option(metavar="D", help="auto, or a torch device such as cuda:1.")
    ] = "auto",
    state: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Where memory between rounds is kept. Default: ~/.local/state/fedopt."
        ),
    ] = None,
    new_study: Annotated[
        bool, typer.Option("--new-study", help="Leave the unfinished study that --state remembers.")
    ] = False,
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
    from fedopt.transport.credentials import Credentials

    tls = Credentials.chosen(credentials, insecure)
    if data is None and partition is None:
        raise SettingsError("give --data PATH, or --partition INDEX for a share of a built-in data set")
    if data is not None and not (data := data.expanduser()).exists():
        raise InputError(f"--data: {data} does not exist")

    def read(key: str, text: str) -> object:
        return functools.reduce(operator.getitem, key.split("."), read_arguments([f"{key}={text}"]))

    tune_libraries()
    import_torch()

    from fedopt.core.usercode import load_file
    from fedopt.transport.settings import ClientOptions, parse_overrides
    from fedopt.transport.study import StudyMismatch
    from fedopt_client.client import Client

    for file in plugin or []:
        load_file(file)
    options = ClientOptions(data, partition, model, loss, device, parse_overrides(settings or [], read))
    options.check()
    gc.freeze()
    try:
        asyncio.run(
            Client(server, name, tls, options, state, patience, save and save.expanduser(), new_study).run()
        )
    except StudyMismatch as error:
        raise InputError(f"{error}. To take part in that, start the client with --new-study.") from None
