"""Logged names and settings as the words of a heading or a caption."""

import re

from fedopt.metrics.names import SPREAD, WORST

_WORDS = {
    **{word: word.upper() for word in ("auc", "auroc", "f1", "mae", "mse", "rmse", "r2", "sgd")},
    "iou": "IoU",
    "dice": "Dice",
    "lr": "learning rate",
}
_PHRASES = {
    "auc_by_label": "mean AUC over labels",
    "c_index": "C-index",
    "epsilon": "privacy spent (ε)",
    "seconds": "seconds a round",
    "bytes_up": "bytes that clients send a round",
    "bytes_down": "bytes that clients receive a round",
}


def words(name: str) -> str:
    """`top-5 accuracy` for `top_5`, and `Dice of liver` for `dice[liver]`."""
    for end, phrase in ((WORST, "{} of the worst tenth of clients"), (SPREAD, "spread of {} over clients")):
        if name.endswith(end):
            return phrase.format(words(name.removesuffix(end)))
    if of_class := re.fullmatch(r"([^\[]+)\[(.*)\]", name, re.DOTALL):
        return f"{words(of_class[1].removesuffix('_by_label'))} of {of_class[2]}"
    if top := re.fullmatch(r"top_(\d+)", name):
        return f"top-{top[1]} accuracy"
    if name in _PHRASES:
        return _PHRASES[name]
    return " ".join(_WORDS.get(word, word) for word in re.split(r"[_.]", name))


def setting(path: str) -> str:
    """`server learning rate` for `server.optimizer.lr`. A name that the user gave an axis stays as it is."""
    if not re.fullmatch(r"[a-z][a-z0-9_.]*", path):
        return path
    return " ".join(_WORDS.get(word, word) for word in re.split(r"[_.]", path.replace("optimizer.lr", "lr")))


def heading(name: str) -> str:
    """`words`, with a capital."""
    return capitalized(words(name))


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:] if text[:1].isascii() else text
