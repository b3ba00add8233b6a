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
    remove: Annotated[
        list[str] | None, typer.Option(metavar="X,Y", help="The clients to take off the roster.")
    ] = None,
    days: Annotated[int, typer.Option(min=1, max=3650, help="How long new certificates last.")] = 730,
) -> None:
    """Make credentials for mutual TLS, or add and remove clients in --out."""
    from fedopt.transport.addresses import listed
    from fedopt.transport.credentials import ROSTER
    from fedopt_server.certificates import AUTHORITY_FOLDER, SERVER_FOLDER, issue
    from fedopt_server.roster import read_roster

    out = out.expanduser()
    host_names, added, removed = (
        [word.strip() for word in text.split(",") if word.strip()]
        for text in (hosts, clients, ",".join(remove or ()))
    )
    lines = [f"wrote {folder}" for folder in issue(out, host_names, added, days, removed)]
    if lines:
        secret = out / AUTHORITY_FOLDER
        lines.append(f"Give each party its own folder. Keep {secret} from all of them: it signs new ones.")
    admitted = listed(read_roster(out / SERVER_FOLDER)) or "nobody"
    lines.append(f"The roster admits {admitted}. Copy {out / SERVER_FOLDER / ROSTER} to the server.")
    print(*lines, sep="\n", file=sys.stderr)
