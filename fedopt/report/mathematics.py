"""Mathematics between dollar signs in a study's labels, as in `$\\lambda = 10^{-3}$`.

Only a small part of LaTeX counts, which matplotlib, LaTeX and browsers all set. Anything else stays text, so
a label cannot run a command in a paper, or put markup on a page.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable
from html import escape

_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi "
    "chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
LETTERS = {
    rf"\{name}": unicodedata.lookup(f"greek {case} letter {name.replace('ambda', 'amda')}")
    for name in _GREEK.split()
    for case in ["capital" if name.istitle() else "small"]
} | {r"\varepsilon": "ε", r"\varphi": "φ", r"\ell": "\N{SCRIPT SMALL L}", r"\infty": "∞", r"\nabla": "∇"}
OPERATORS = {sign: sign for sign in "+=/(),.<>"} | {
    "-": "\N{MINUS SIGN}",
    r"\times": "\N{MULTIPLICATION SIGN}",
    r"\sim": "\N{TILDE OPERATOR}",
    r"\cdot": "⋅",
    r"\pm": "±",
    r"\leq": "≤",
    r"\geq": "≥",
    r"\neq": "≠",
    r"\approx": "≈",
    r"\in": "∈",
    r"\to": "→",
    r"\dagger": "†",
    r"\%": "%",
    r"\,": "\N{THIN SPACE}",
}
ACCENTS = {r"\hat": "^", r"\bar": "¯", r"\tilde": "~"}

# As in Pandoc, no space stands inside the signs and no digit after them, so prices stay text.
_SPAN = re.compile(r"(?<![\w\\$])\$(?=\S)([^$\n]{1,120})(?<=\S)\$(?![\d$])")
_TOKEN = re.compile(r"\\(?:mathrm|text)\{[A-Za-z0-9]+\}|\\[A-Za-z]+|\\.|[^ ]")


class Label(str):
    """Text that the author of a study wrote, and that may hold mathematics. Names in data never do."""


def convert(text: str, plain: Callable[[str], str], formula: Callable[[str], str]) -> str:
    """`text` with its plain parts and, if it is a `Label`, the inside of each formula converted."""
    parts, done = [], 0
    for span in _SPAN.finditer(text) if isinstance(text, Label) else ():
        if mathml(span[1]):
            parts += [plain(text[done : span.start()]), formula(span[1])]
            done = span.end()
    return "".join([*parts, plain(text[done:])])


def as_html(text: str) -> str:
    return convert(text, escape, lambda formula: f"<math>{mathml(formula)}</math>")


def as_mathtext(text: str) -> str:
    """For matplotlib's `parse_math=True`."""
    return convert(text, lambda plain: plain.replace("$", r"\$"), "${}$".format)


def mathml(formula: str) -> str | None:
    """None unless all of `formula` is of the part of LaTeX that counts."""
    tokens = _TOKEN.findall(formula + "}")[::-1]
    try:
        row = _row(tokens)
    except (IndexError, ValueError):
        return None
    return None if tokens else row


def _row(tokens: list[str]) -> str:
    """What stands before the next closing brace. `tokens` are reversed, and are used up."""
    items: list[str] = []
    while not items or tokens[-1] != "}":
        item, scripts = _atom(tokens), {}
        while tokens[-1] in ("_", "^") and tokens[-1] not in scripts:
            mark = tokens.pop()
            scripts[mark] = _atom(tokens, simple=True)
        tag = "m" + "sub" * ("_" in scripts) + "sup" * ("^" in scripts)
        items.append(
            f"<{tag}>{item}{scripts.get('_', '')}{scripts.get('^', '')}</{tag}>" if scripts else item
        )
    tokens.pop()
    return f"<mrow>{''.join(items)}</mrow>"


def _atom(tokens: list[str], simple: bool = False) -> str:
    """`simple`: one sign or a group, as a subscript must be."""
    token = tokens.pop()
    if token == "{":
        return _row(tokens)
    if token.isascii() and token.isalnum():
        return f"<mn>{token}</mn>" if token.isdigit() else f"<mi>{token}</mi>"
    if token in LETTERS:
        return f"<mi>{LETTERS[token]}</mi>"
    if upright := re.fullmatch(r"\\\w+\{(\w+)\}", token):
        return f"<mtext>{upright[1]}</mtext>"
    if token in OPERATORS and not (simple and token == r"\,"):
        return "<mn>.</mn>" if token == "." else f'<mo stretchy="false">{escape(OPERATORS[token])}</mo>'
    if simple:
        raise ValueError(token)
    if token in ACCENTS:
        return f'<mover accent="true">{_group(tokens)}<mo>{ACCENTS[token]}</mo></mover>'
    if token == r"\frac":
        return f"<mfrac>{_group(tokens)}{_group(tokens)}</mfrac>"
    if token == r"\sqrt":
        return f"<msqrt>{_group(tokens)}</msqrt>"
    raise ValueError(token)


def _group(tokens: list[str]) -> str:
    if tokens.pop() != "{":
        raise ValueError("expected a brace")
    return _row(tokens)
