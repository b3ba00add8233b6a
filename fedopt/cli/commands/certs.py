import sys
from pathlib import Path
from typing import Annotated

import typer

from fedopt.cli.app import app


@app.command()
def certs(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets one folder for each party.")],
    hosts: Annotated[
        str, typer.Option(metavar="A,B", help="Every name and address by which clients reach the server.")
    ] = "",
    clients: Annotated[str, typer.Option(metavar="X,Y,Z", help="The clients to add.")] = "",
    days: Annotated[int, typer.Option(min=1, max=3650, help="How long new certificates last.")] = 730,
) -> None:
    """Make credentials for mutual TLS, or add clients to those in --out."""
    from fedopt_server.certificates import AUTHORITY_FOLDER, issue

    out = out.expanduser()
    host_names, names = (
        [word.strip() for word in text.split(",") if word.strip()] for text in (hosts, clients)
    )
    written = issue(out, host_names, names, days)
    for folder in written:
        print(f"wrote {folder}", file=sys.stderr)
    advice = (
        f"Give each party its own folder. Keep {out / AUTHORITY_FOLDER} from all of them: it signs new ones."
    )
    print(advice if written else f"{out} already has these credentials.", file=sys.stderr)
