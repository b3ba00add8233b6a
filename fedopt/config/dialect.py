"""The YAML of config files: numbers as people type them, no surprising booleans, and bounded size.

A YAML 1.2 library would not do: it reads the label `007` as 7, and does not limit what aliases expand to.
"""

import re
from typing import Any

import yaml

# Whatever matches none of these is text, which a setting reads as its own type: `no`, `007`, `12:30`.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*|[1-9][0-9]{0,2}(_[0-9]{3})+)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.inf)|\.nan",
    "merge": r"<<",
}


class Loader(yaml.SafeLoader):
    DEEPEST = 32
    MOST_VALUES = 500_000  # counting an alias as all that it stands for

    yaml_implicit_resolvers: dict[Any, Any] = {}

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._depth = self._values = 0
        self._reached = 0  # the deepest level inside the node that is being composed
        self._extents: dict[yaml.Node | None, tuple[int, int]] = {}  # an anchor's values and levels

    def fetch_flow_collection_start(self, TokenClass: Any) -> None:
        # The scanner runs ahead of the composer, and slows with every bracket that is open.
        if self.flow_level >= self.DEEPEST:
            raise _refusal(f"settings nest more than {self.DEEPEST} levels deep", self.get_mark())
        super().fetch_flow_collection_start(TokenClass)

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            if node not in self._extents:
                raise _refusal("an alias stands inside what it names", event.start_mark)
            self._count(*self._extents[node], event.start_mark)
            return node
        before, reached, self._reached = self._values, self._reached, 0
        self._count(1, 1, event.start_mark)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor is not None:
            self._extents[node] = (self._values - before, self._reached - self._depth)
        self._reached = max(reached, self._reached)
        if isinstance(node, yaml.MappingNode):
            _refuse_repeated_keys(node)
        return node

    def _count(self, values: int, levels: int, mark: Any) -> None:
        self._values += values
        self._reached = max(self._reached, self._depth + levels)
        if self._reached > self.DEEPEST:
            raise _refusal(f"settings nest more than {self.DEEPEST} levels deep", mark)
        if self._values > self.MOST_VALUES:
            raise _refusal(f"more than {self.MOST_VALUES:,} values, once aliases are expanded", mark)


class Dumper(yaml.SafeDumper):
    """Quotes text that either YAML 1.1 or our loader would take for something else."""


for _kind, _pattern in _SCALARS.items():
    for _side in (Loader, Dumper):
        _side.add_implicit_resolver(f"tag:yaml.org,2002:{_kind}", re.compile(f"(?:{_pattern})\\Z"), None)


def _refuse_repeated_keys(mapping: yaml.MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in lines:
                raise _refusal(f"'{key.value}' was already given on line {lines[key.value]}", key.start_mark)
            lines[key.value] = key.start_mark.line + 1


def _refusal(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
