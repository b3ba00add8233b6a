"""`fedopt export`: a finished model as ONNX, with the scaling of its inputs and outputs inside."""

from __future__ import annotations

import json
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedopt.core.errors import FedoptError, InputError, RunError, describe
from fedopt.core.files import writing
from fedopt.core.validation import validate
from fedopt.data.examples import map_tensors, tensors_in
from fedopt.data.reading.transforms import Normalization
from fedopt.data.sources.table import TableSource
from fedopt.data.sources.table.schema import Schema
from fedopt.losses.outputs import scores
from fedopt.models.base import call
from fedopt.runs.prediction import interpreting_loss
from fedopt.runs.saved import Run, SavedModel

TRACED, CHECKED = 3, 5  # examples. They differ, so that a batch size that was traced in is found out.
TOLERANCE = 1e-3  # of the outputs' range


def export(run: Run, out: str | os.PathLike[str], *, example: Any = None, model: Any = None) -> Path:
    """Write the model as ONNX, once onnxruntime has given its answers. Returns the path.

    Args:
        run: a run folder, the file that `client --save` wrote, or what `fedopt.simulate` returned.
        out: the file, which ends in .onnx.
        example: some input as for `predict`. It is needed where the run records no single input shape.
        model: what builds the network, if the run got it from Python or its file has moved.
    """
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise InputError("exporting needs the ONNX libraries: pip install 'fedopt[onnx]'")
    if (path := Path(out).expanduser()).suffix.lower() != ".onnx":
        raise InputError(f"--out: {path} must end in .onnx")
    saved = SavedModel.open(run, model)
    given = None if example is None else saved.source.read_inputs(example, saved.description).examples
    if given is not None and not len(given):
        raise InputError("--example: it holds no examples")
    encoded = _made_up(saved) if given is None else given.take(torch.arange(CHECKED) % len(given)).inputs
    encoded = map_tensors(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, encoded)
    try:
        with _quietly(), torch.no_grad():
            whole = _WholeModel(saved, encoded).eval()
            inputs = whole.unscaled(encoded)
            program = _traced(whole, [tensor[:TRACED] for tensor in inputs])
            expected, (found,) = whole(*inputs), program(*inputs)
    except FedoptError:
        raise
    except Exception as error:
        cause = describe(error.__cause__ or error).partition("\n")[0]
        raise RunError(f"torch cannot export this model to ONNX: {cause:.600}") from error
    limit = TOLERANCE * float(expected.abs().max())
    if found.shape != expected.shape or not (found - expected).abs().max() <= limit:
        raise RunError("the ONNX model's answers differ from torch's, so it was not written")
    program.model.metadata_props.update({key: json.dumps(own) for key, own in whole.facts.items()})
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        program.save(path)
    return path


class _WholeModel(nn.Module):
    """From inputs in their own units to probabilities, or to numbers in the label's unit."""

    def __init__(self, saved: SavedModel, encoded: Any) -> None:
        super().__init__()
        description, self.model, self._form = saved.description, saved.module().float(), encoded
        self.facts: dict[str, object] = {"classes": description.classes} if description.classes else {}
        self._scaling: Tensor | None = None  # the mean, the deviation and what fills a gap
        self._unit = (0.0, 1.0)
        if isinstance(saved.source, TableSource):
            schema = Schema.of(description)
            columns = [(each, category) for each in schema.features for category in each.categories or [None]]
            self._scaling = torch.tensor([(each.mean, each.std, each.fill) for each, _ in columns]).T
            self._unit = (schema.label.mean, schema.label.std)
            self.facts["inputs"] = [
                each.name if own is None else f"{each.name}={own}" for each, own in columns
            ]
        elif (stored := description.encoding.get("normalize")) is not None:
            channels = encoded.shape[1] if encoded.ndim == 4 else 1
            mean, std = validate(Normalization, stored, "data.normalize").by_channel(channels)
            self._scaling = torch.from_numpy(np.stack([mean, std, mean])[..., None, None]).float()
        elif "columns" in description.encoding:
            self.facts["inputs"] = description.encoding["columns"]
        outputs = scores(call(self.model, encoded))
        self._loss = interpreting_loss(saved.built_in_loss, description, outputs[0].numel() == 1)
        self.output = "scores"
        if outputs.ndim <= 2 and self._loss.probabilities(outputs) is not None:
            self.output = "probabilities"
        elif not description.classes and self._loss.name not in ("hinge", "one-class-svm"):
            self.output = "prediction"

    @property
    def input_names(self) -> list[str]:
        count = len(tensors_in(self._form))
        if isinstance(self._form, Mapping) and len(self._form) == count:
            return list(self._form)
        return ["input"] if count == 1 else [f"input_{number}" for number in range(1, count + 1)]

    def unscaled(self, encoded: Any) -> list[Tensor]:
        """The inputs that `forward` turns into `encoded`."""
        return tensors_in(encoded if self._scaling is None else encoded * self._scaling[1] + self._scaling[0])

    def forward(self, *inputs: Tensor) -> Tensor:
        if self._scaling is not None:
            mean, std, fill = self._scaling
            inputs = ((torch.where(inputs[0].isnan(), fill, inputs[0]) - mean) / std,)
        each = iter(inputs)
        outputs = scores(call(self.model, map_tensors(lambda _: next(each), self._form)))
        if self.output == "prediction":
            return self._loss.predictions(outputs) * self._unit[1] + self._unit[0]
        probabilities = self._loss.probabilities(outputs) if self.output == "probabilities" else None
        return outputs if probabilities is None else probabilities


def _made_up(saved: SavedModel) -> Tensor:
    description, generator = saved.description, torch.Generator().manual_seed(0)
    if not description.input_shape or "tokenizer" in description.encoding:
        raise InputError(f"{saved.origin} records no single input shape. Give some input with --example.")
    shape = (CHECKED, *description.input_shape)
    if description.tokens:
        return torch.randint(description.tokens, shape, generator=generator)
    return torch.rand(shape, generator=generator)


def _traced(whole: _WholeModel, inputs: list[Tensor]) -> Any:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    batch, free = torch.export.Dim("batch"), torch.export.Dim.AUTO
    # A text's length may vary, if the model allows it.
    axes = [{0: batch} | ({1: free} if x.ndim == 2 and not x.is_floating_point() else {}) for x in inputs]
    program: Any = torch.onnx.export(
        whole,
        tuple(inputs),
        input_names=whole.input_names,
        output_names=[whole.output],
        dynamic_shapes=(tuple(axes),),
        verbose=False,
    )
    ClearMetadataAndDocStringPass()(program.model)  # its stack traces name this machine's files
    return program


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own internals, and of libraries that the model does not use."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
