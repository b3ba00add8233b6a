from pathlib import Path
from typing import Annotated

import typer

from fedopt.cli.app import app, import_torch
from fedopt.core.errors import RunError, SettingsError


@app.command()
def sweep(
    study: Annotated[Path, typer.Argument(metavar="STUDY", help="A YAML file: a base, variants and seeds.")],
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE ...]", help="Keys of the study, or settings for every run."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The study's folder. Default: runs/ and its name.")
    ] = None,
    workers: Annotated[int | None, typer.Option(metavar="N", help="Use at most N cores.")] = None,
    report: Annotated[bool, typer.Option(help="Write report.html and the figures at the end.")] = True,
) -> None:
    """Run a study on every core. Run it again to carry on where it stopped."""
    import_torch()
    import fedopt
    from fedopt.config.files import read_arguments
    from fedopt.report.tables import headline_tables
    from fedopt.report.view import View
    from fedopt.sweeps import run
    from fedopt.sweeps.study import StudySettings

    if stray := [word for word in words or [] if "=" not in word]:
        raise SettingsError(f"expected one study file, then KEY=VALUE; got {stray[0]}")
    given = read_arguments(words or [])
    keys = {key: given.pop(key) for key in StudySettings.model_fields if key in given}
    out = out or Path("runs", run.study_name(study))
    results = run.sweep(study, out=out, workers=workers, overrides=given, progress=True, **keys)

    for table in headline_tables(View(results)):
        typer.echo(table.markdown())
    page = f", and its report is {fedopt.write_report(out)}" if report else ""
    typer.echo(f"The study is in {out}{page}", err=True)
    if failed := [trial for trial in results.trials if trial.outcome.status == "failed"]:
        raise RunError(
            f"{len(failed)} run(s) failed, and the same command tries them again. "
            f"The first, in {failed[0].folder}: {failed[0].outcome.reason}"
        )
