"""Writes made-up help-desk tickets: python make_tickets.py FOLDER

The phrases are model-written and model-labelled. Those of the test set never occur in training.
"""

import json
import sys
from pathlib import Path

PHRASES = {
    "account": [
        "I forgot my password",
        "I cannot log in",
        "my username is not recognised",
        "my profile has been locked",
        "the verification code is rejected",
        "signing in fails every time",
        "I need to reset my credentials",
    ],
    "billing": [
        "I was charged twice",
        "the invoice shows the wrong amount",
        "my card was declined",
        "I want my money back",
        "there is an extra fee on my statement",
        "the payment did not go through",
        "the price was higher than advertised",
    ],
    "delivery": [
        "my parcel has not arrived",
        "the courier went to another address",
        "tracking has not moved for a week",
        "the shipment is stuck at customs",
        "the box was left at a neighbour's door",
        "the package got lost in the mail",
        "when will the driver bring it",
    ],
}
FRAMES = ["{}.", "Hello, {}.", "Please help: {}!", "Sorry to write again, but {}.", "{}, what now?", "Hi, {}"]
TRAINED = 5  # of each topic's phrases


def main(folder: Path) -> None:
    splits: dict[str, list[str]] = {"train": [], "test": []}
    for number, (topic, phrases) in enumerate(PHRASES.items()):
        for place, phrase in enumerate(phrases):
            for turn, frame in enumerate(FRAMES):
                # Each desk sees two of the three topics.
                row = {"text": frame.format(phrase), "topic": topic, "desk": "abc"[(number + turn % 2) % 3]}
                splits["train" if place < TRAINED else "test"].append(json.dumps(row) + "\n")
    folder.mkdir(parents=True, exist_ok=True)
    for name, lines in splits.items():
        (folder / f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
