import gc
import os
from pathlib import Path
from typing import Annotated

import typer

from fedopt.cli.app import Out, Resume, Words, app, import_torch, run_folder, run_settings
from fedopt.cli.logs import Format, LogFormat, service_log

Folder = Annotated[
    Path | None, typer.Option("--credentials", metavar="DIR", help="This party's folder from `fedopt certs`.")
]
Insecure = Annotated[bool, typer.Option("--insecure", help="Plaintext, with no proof of who is who.")]


def tune_libraries() -> None:
    """Must come before torch and gRPC are imported."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its lines repeat ours, less clearly
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # idle threads would spin while the network waits
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # small pages take longer to fault in than to fill


@app.command()
def server(
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where clients connect. Port 0 picks one.")
    ],
    words: Words = None,
    credentials: Folder = None,
    insecure: Insecure = False,
    out: Out = None,
    resume: Resume = False,
    prometheus: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve the study's status to Prometheus here.")
    ] = None,
    log_format: LogFormat = Format.TEXT,
) -> None:
    """Train with clients that connect over gRPC."""
    with service_log(log_format):
        from fedopt.transport.credentials import Credentials

        tls = Credentials.chosen(credentials, insecure)
        folder = run_folder(out, resume)
        settings = run_settings(words, folder, resume)
        tune_libraries()
        import_torch()

        from fedopt.config.resolve import resolve
        from fedopt_server.serve import serve

        config = resolve(settings, folder if resume else None)
        gc.freeze()  # a collection that walks all of torch takes as long as many rounds
        serve(config, listen, tls, folder, resume, prometheus=prometheus)
