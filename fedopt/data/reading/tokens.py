"""Text as the token ids that transformers models take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedopt.core.errors import InputError, describe
from fedopt.data.examples import IGNORED, Examples, Sample
from fedopt.data.population import offsets_of
from fedopt.data.reading.datasets import shifted

CHUNK = 4096


def tokenizer_recipe(name: str, length: int) -> dict[str, Any]:
    """All of a tokenizer as JSON values, so that neither a site nor `predict` has to fetch it."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        definition = tokenizer.backend_tokenizer.to_str()
    except Exception as error:
        raise InputError(f"data.tokenizer: cannot load {name}: {describe(error)}") from error
    return {
        "definition": definition,
        "size": len(tokenizer),
        "length": min(length, tokenizer.model_max_length),
        "pad": next((i for i in (tokenizer.pad_token_id, tokenizer.eos_token_id) if i is not None), 0),
        "types": "token_type_ids" in tokenizer.model_input_names,
    }


@dataclass(frozen=True)
class TokenExamples(Examples):
    """The tokens of all texts in one array. A batch is padded on the right, to its own longest."""

    ids: np.ndarray
    types: np.ndarray | None  # which text of a pair each token is from
    offsets: np.ndarray
    pad: int
    next_token: bool

    forkable = True

    @classmethod
    def of(
        cls, columns: Sequence[Sequence[str]], recipe: Mapping[str, Any], next_token: bool
    ) -> TokenExamples:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_str(recipe["definition"])
        tokenizer.no_padding()
        tokenizer.enable_truncation(recipe["length"])
        paired = len(columns) == 2
        texts = list(zip(*columns, strict=True)) if paired else columns[0]
        ids, types = [], []
        for start in range(0, len(texts), CHUNK):
            for encoding in tokenizer.encode_batch(texts[start : start + CHUNK]):
                ids.append(np.array(encoding.ids or [recipe["pad"]], np.int32))
                if paired and recipe["types"]:
                    types.append(np.array(encoding.type_ids or [0], np.int8))
        offsets = offsets_of(np.array([len(each) for each in ids]))
        return cls(
            np.concatenate(ids), np.concatenate(types) if types else None, offsets, recipe["pad"], next_token
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def take(self, index: Tensor, seed: int | None = None) -> Sample:
        rows = index.cpu().numpy()
        lengths = self.offsets[rows + 1] - self.offsets[rows]
        places = np.arange(lengths.max())
        real = places < lengths[:, None]
        positions = self.offsets[rows, None] + places * real
        arrays = {"input_ids": np.where(real, self.ids[positions], self.pad), "attention_mask": real}
        if self.types is not None:
            arrays["token_type_ids"] = self.types[positions] * real
        inputs = {name: torch.from_numpy(array).long() for name, array in arrays.items()}
        if not self.next_token:
            return Sample(inputs, None)
        return Sample(
            inputs, shifted(inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, IGNORED))
        )
