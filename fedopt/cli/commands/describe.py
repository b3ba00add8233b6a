import logging
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedopt.cli.app import Words, app, import_torch, run_folder
from fedopt.cli.commands.server import Folder, Insecure, tune_libraries
from fedopt.cli.logs import Format, LogFormat, service_log
from fedopt.core.errors import SettingsError

if TYPE_CHECKING:
    from fedopt.transport.credentials import Credentials

Listen = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Ask the sites that connect here.")]

log = logging.getLogger(__name__)


def server_credentials(listen: str | None, folder: Path | None, insecure: bool) -> "Credentials | None":
    """For a command that works both on this machine's files and over sites."""
    if listen is None:
        if folder is not None or insecure:
            raise SettingsError("--credentials and --insecure go with --listen HOST:PORT")
        return None
    from fedopt.transport.credentials import Credentials

    tune_libraries()
    return Credentials.chosen(folder, insecure)


@app.command()
def describe(
    words: Words = None,
    listen: Listen = None,
    credentials: Folder = None,
    insecure: Insecure = False,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Gets the page and CSV files. Default: new in runs/.")
    ] = None,
    log_format: LogFormat = Format.TEXT,
) -> None:
    """Count each site's rows, gaps and values, and point out what looks wrong. Prints the page's path."""
    with service_log(log_format) if listen else nullcontext():
        from fedopt.config.files import read_arguments

        tls, settings = server_credentials(listen, credentials, insecure), read_arguments(words or [])
        import_torch()

        from fedopt.analysis.describing import describing_config, simulated_profiles, survey
        from fedopt.analysis.evaluating import report_folder
        from fedopt.config.resolve import resolve
        from fedopt.report.survey import MOST_FINDINGS, write_survey

        folder, notes = run_folder(report_folder(out), False), []
        if settings.pop("privacy", None):
            notes.append(
                "These counts have no noise. The config's privacy, and its epsilon, do not cover them."
            )
            log.warning("%s", notes[0])
        config = describing_config(resolve(settings))
        answers: dict[str, Any]
        if listen is None:
            answers = simulated_profiles(config)
        else:
            from fedopt.transport.queries import Query
            from fedopt_server.queries import ask_sites

            replies = ask_sites(config, Query("describe"), listen, tls, folder)
            answers = {site: own if isinstance(own, str) else own.content for site, own in replies.items()}
        result = survey(config.data, answers)
        for site, reason in list(result.missing.items())[:MOST_FINDINGS]:
            log.warning("Site %s is not described: %s", site, reason)
        for finding in result.findings[:MOST_FINDINGS]:
            log.warning("%s", finding)
        typer.echo(write_survey(result, folder, notes))
