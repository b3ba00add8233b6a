import inspect
import json
from typing import Annotated

import typer

from fedopt.cli.app import app, import_torch
from fedopt.core.errors import SettingsError, suggest


@app.command("list")
def list_parts(
    kind: Annotated[str | None, typer.Argument(help="Only this kind, such as optimizer.")] = None,
    plugin: Annotated[
        list[str] | None, typer.Option(metavar="FILE.py", help="Add this file's parts.")
    ] = None,
) -> None:
    """Show every named part, with its settings and defaults."""
    import_torch()
    import fedopt.config.schema  # noqa: F401 (it opens every kind)
    from fedopt.core.parts import KINDS
    from fedopt.core.usercode import load_file

    for file in plugin or []:
        load_file(file)
    if kind is not None and kind not in KINDS:
        raise SettingsError(f"unknown kind '{kind}'. {suggest(kind, KINDS)}")
    for title in [kind] if kind else sorted(KINDS):
        root = KINDS[title]
        typer.secho(title + (f" (default: {root.default_name})" if root.default_name else ""), bold=True)
        for name, part in sorted(root.registered().items()):
            typer.echo(f"  {name:18}{inspect.cleandoc(part.__doc__ or '').partition(chr(10))[0]}")
            settings = [
                f"{key}={'(required)' if field.is_required() else json.dumps(field.default, default=str)}"
                for key, field in part.model_fields.items()
                if not field.exclude
            ]
            if server_lr := getattr(part, "server_lr", None):
                settings.append(f"(on the server lr={server_lr})")
            if settings:
                typer.echo(f"  {'':18}{' '.join(settings)}")
        typer.echo()
