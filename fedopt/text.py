"""Text from a user's file or another party, on its way into a log or a figure."""


def printable(text: str, longest: int = 500) -> str:
    """One line of limited length, without control characters."""
    line = "".join(letter if letter.isprintable() else " " for letter in text[:longest])
    return line if len(text) <= longest else line[:-1] + "…"


def without_controls(text: str) -> str:
    """Whole lines, without what would steer a terminal."""
    return "\n".join(printable(line, len(line)) for line in text.split("\n"))
