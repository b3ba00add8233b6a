from pathlib import Path
from typing import Annotated

import typer

from fedopt.cli.app import app


@app.command()
def report(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR [DIR ...]", help="Runs, studies, or folders of them.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE.html", help="Default: report.html in DIR, or here if there are several."),
    ] = None,
    target: Annotated[float | None, typer.Option(help="Count the rounds to this value, such as 0.8.")] = None,
    metric: Annotated[
        str | None,
        typer.Option(help="Any logged figure, such as dice or unseen_loss. Default: accuracy, else loss."),
    ] = None,
    score: Annotated[
        str | None, typer.Option(help="last, best, or N for the mean of the last N evaluations.")
    ] = None,
    formats: Annotated[str, typer.Option(help="Of the figures' files.")] = "pdf,png,svg",
) -> None:
    """Write one self-contained HTML page, and its figures and tables as files. Prints the page's path."""
    from fedopt.report.page import write_report

    kinds = formats.replace(",", " ").split()
    typer.echo(write_report(*folders, out=out, target=target, metric=metric, score=score, formats=kinds))
