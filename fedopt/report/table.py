"""A table of a report, and its forms in Markdown and LaTeX."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from fedopt.core.text import without_controls
from fedopt.report.mathematics import Label, convert

_LATEX = {
    **{letter: f"\\{letter}" for letter in "&%$#_{}"},
    **{letter: f"{{{letter}}}" for letter in "[*"},  # after `\\` they would be its arguments
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "†": r"$\dagger$",
    "∞": r"$\infty$",
    "\N{GREEK SMALL LETTER ALPHA}": r"$\alpha$",
    "ε": r"$\varepsilon$",
    "μ": r"$\mu$",
}


class Entry(NamedTuple):
    text: str
    merit: float = math.nan  # more is better; NaN cannot win
    best: bool = False


@dataclass(frozen=True)
class ReportTable:
    name: str
    caption: str
    header: list[str]
    rows: list[list[Entry]]
    labels: int = 1  # so many leading columns are words, and set flush left

    def markdown(self) -> str:
        rows = [
            [f"**{_markdown(e.text)}**" if e.best else _markdown(e.text) for e in row] for row in self.rows
        ]
        rule = ["---" if place < self.labels else "--:" for place in range(len(self.header))]
        lines = [f"| {' | '.join(row)} |" for row in [list(map(_markdown, self.header)), rule, *rows]]
        return "\n".join([_markdown(self.caption), "", *lines, ""])

    def latex(self) -> str:
        rows = [
            [rf"\textbf{{{_latex(e.text)}}}" if e.best else _latex(e.text) for e in row] for row in self.rows
        ]
        header, *body = (" & ".join(row) + r" \\" for row in [list(map(_latex, self.header)), *rows])
        columns = ("l" * self.labels).ljust(len(self.header), "r")
        lines = [
            *(r"% Needs \usepackage{booktabs}.", r"\begin{table}", r"\centering"),
            *(rf"\caption{{{_latex(self.caption)}}}", rf"\label{{tab:{self.name}}}"),
            *(rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
            *(r"\end{tabular}", r"\end{table}", ""),
        ]
        return "\n".join(lines)


def _markdown(text: str) -> str:
    def plain(part: str) -> str:
        # An underscore inside a word is no emphasis, and a `>` inside a cell no quotation.
        return re.sub(r"[\\`*\[\]<|&~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", r"\\\g<0>", part)

    return convert(_one_line(text), plain, lambda formula: "${}$".format(formula.replace("<", r"\lt{}")))


def _latex(text: str) -> str:
    def formula(inside: str) -> str:
        return "${}$".format(inside.replace(r"\text{", r"\mathrm{"))  # which needs no package

    return convert(_one_line(text), lambda part: part.translate(str.maketrans(_LATEX)), formula)


def _one_line(text: str) -> str:
    line = " ".join(without_controls(text).split())
    return Label(line) if isinstance(text, Label) else line
