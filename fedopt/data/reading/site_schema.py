"""What one party's data looks like, and the description that several such schemas agree on."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, StrictInt, StrictStr, ValidationError

from fedopt.core.errors import InputError
from fedopt.core.parts import Settings
from fedopt.data.description import Description

MOST_CLASSES = 1 << 20
# Beyond this many classes, whole numbers that are mostly unused are taken for a mistake.
MANY_CLASSES = 1000

Task = Literal["auto", "classification", "regression", "raw"]
Label = (
    Annotated[StrictInt, Field(gt=-(1 << 63), lt=MOST_CLASSES)] | Annotated[StrictStr, Field(max_length=1000)]
)
Shape = Annotated[tuple[Annotated[PositiveInt, Field(lt=1 << 31)], ...], Field(max_length=8)]


class SiteSchema(Settings):
    """All that a site tells the server about images, arrays or a Hugging Face data set."""

    kind: Literal["numbers", "pictures", "text"] = "numbers"
    input_shape: Shape = ()
    tokens: int = Field(default=0, ge=0)
    target_shape: Shape = ()
    labels: tuple[Label, ...] = Field(default=(), max_length=MOST_CLASSES)  # those that occur, without counts
    sparse: bool = False  # whether the labels are integers that only `task=auto` takes for classes
    structured: bool = False  # whether an example's target is several tensors, such as boxes and their labels


def parse_schema(site: str, summary: Mapping[str, Any]) -> SiteSchema:
    try:
        return SiteSchema.model_validate(summary)
    except ValidationError as error:
        raise InputError(f"{site} sent a malformed summary: {error.errors()[0]['msg']:.200}") from None


def describe_targets(schemas: Mapping[str, SiteSchema], classes: Sequence[str] | None = None) -> Description:
    """A description of the targets, and of inputs if all parties' have one shape."""
    (first, model), every = next(iter(schemas.items())), schemas.values()
    for party, schema in schemas.items():
        if schema.kind != model.kind:
            raise InputError(f"{party} holds {schema.kind}, but {first} holds {model.kind}")
        if _targets(schema) != _targets(model):
            raise InputError(f"{party} has {_targets(schema)}, but {first} has {_targets(model)}")
    shapes = {schema.input_shape for schema in every}
    inputs = Description(
        input_shape=model.input_shape if len(shapes) == 1 else (), tokens=max(each.tokens for each in every)
    )
    if not model.labels:
        encoding = {"targets": "structured"} if model.structured else {}
        return inputs.model_copy(update={"outputs": math.prod(model.target_shape), "encoding": encoding})
    labels = set().union(*(schema.labels for schema in every))
    numbers = sorted(label for label in labels if isinstance(label, int))
    indices = bool(numbers) and numbers[0] >= 0 and not (classes and set(map(str, numbers)) <= set(classes))
    if classes:
        names = tuple(classes)
    elif indices:
        if model.sparse and numbers[-1] >= max(MANY_CLASSES, 10 * len(numbers)):
            raise InputError(
                f"the targets are whole numbers up to {numbers[-1]:,}, which would make as many classes. "
                "For regression give floats or set data.task=regression; else set data.task=classification."
            )
        names = tuple(map(str, range(numbers[-1] + 1)))
    elif all(schema.labels == model.labels for schema in every):
        names = tuple(map(str, model.labels))
    else:
        names = tuple(map(str, numbers)) or tuple(sorted(map(str, labels)))
    return inputs.model_copy(
        update={
            "classes": names,
            "outputs": len(names),
            "per_position": bool(model.target_shape),
            "encoding": {"labels": "indices" if indices else "names"},
        }
    )


def casefolded(name: str) -> str:
    """A name to compare by: in lower case and NFC, without stray spaces."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def _targets(schema: SiteSchema) -> str:
    if schema.structured:
        return "targets of several tensors"
    if not schema.labels:
        return f"float targets of shape {list(schema.target_shape[-1:])}"
    kinds = {"text" if isinstance(label, str) else "integer" for label in schema.labels}
    return f"{' and '.join(sorted(kinds))} labels" + (" at each position" if schema.target_shape else "")
