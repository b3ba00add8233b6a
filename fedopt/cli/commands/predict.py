import sys
from pathlib import Path
from typing import Annotated

import typer

from fedopt.cli.app import app, import_torch

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or the file of `client --save`.")]
MovedModel = Annotated[
    str | None, typer.Option(metavar="FILE.py:FUNCTION", help="Builds the model, if its file has moved.")
]
Device = Annotated[str, typer.Option(metavar="D", help="auto, or a torch device such as cpu, cuda:1 or mps.")]


@app.command()
def predict(
    run: Run,
    inputs: Annotated[
        Path, typer.Argument(metavar="INPUT", help="A table, images or arrays, as in training.")
    ],
    model: MovedModel = None,
    device: Device = "auto",
) -> None:
    """Apply a run's model to new input. Writes CSV to standard output."""
    import_torch()
    from fedopt.core.spreadsheet import to_csv
    from fedopt.core.text import without_controls
    from fedopt.runs import prediction

    text = to_csv(prediction.predict(run, inputs, model=model, device=device))
    sys.stdout.buffer.write((without_controls(text) if sys.stdout.isatty() else text).encode())
