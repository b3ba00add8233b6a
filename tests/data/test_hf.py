import io
import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import fedopt
from fedopt.config.builder import build
from fedopt.data.sources.hf import HuggingFace
from tests.data.helpers import everything, load
from tests.support import assert_same_state

TEXTS = ["good film", "very very bad film", "fine", "awful"] * 3
ROWS = {"text": TEXTS, "label": ["pos", "neg"] * 6, "user": [10] * 4 + [9] * 8}
STEP = {
    "algorithm": "fedavg",
    "rounds": 1,
    "client": {"optimizer": {"name": "sgd", "lr": 0.1}, "batch_size": "full", "epochs": 1},
}


@pytest.fixture
def reviews(datasets, tmp_path, tiny_bert):
    datasets.Dataset.from_dict(ROWS).to_parquet(path := tmp_path / "reviews.parquet")
    return {"name": "hf", "path": path, "client": "user", "tokenizer_path": tiny_bert, "test_fraction": 0}


def stepped(model, loss):
    """After one step of SGD at 0.1."""
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0 if parameter.grad is None else 0.1 * parameter.grad
    return model


def test_pictures_with_writers(datasets, tmp_path):
    def png(shade):
        Image.new("L", (6, 5), shade).save(file := io.BytesIO(), "png")
        return {"bytes": file.getvalue(), "path": None}

    features = datasets.Features(
        image=datasets.Image(),
        character=datasets.ClassLabel(names=["z", "A", "a"]),
        writer_id=datasets.Value("string"),
    )
    rows = {
        "image": [png(n % 3 * 51) for n in range(60)],
        "character": np.arange(60) % 3,
        "writer_id": ["w2", "w1"] * 30,
    }
    datasets.Dataset.from_dict(rows, features).save_to_disk(tmp_path / "set")
    settings = {"path": tmp_path / "set", "label": "character", "client": "writer_id"}
    dealt = load(data={"name": "hf", **settings})
    assert dealt.description.classes == ("z", "A", "a") and list(dealt.train.names) == ["w1", "w2"]
    assert all(2 <= size < 15 for size in np.diff(dealt.local_test.offsets))
    pictures, labels, _ = everything(dealt.train.examples)
    torch.testing.assert_close(pictures, (labels * 0.2).view(-1, 1, 1, 1).expand(-1, 1, 5, 6))
    new = HuggingFace(**settings).read_inputs(tmp_path / "set", dealt.description)
    torch.testing.assert_close(everything(new.examples).inputs[:3, 0, 0, 0], torch.tensor([0, 0.2, 0.4]))


def test_numbers(datasets, tmp_path):
    x = np.random.default_rng(0).normal(size=(6, 3))
    datasets.Dataset.from_dict({"x": x, "label": x.sum(1)}).to_parquet(path := tmp_path / "rows.parquet")
    dealt = load(data={"name": "hf", "path": path, "test_fraction": 0}, partition={"clients": 2})
    inputs, targets, _ = everything(dealt.train.examples)
    assert np.array_equal(inputs, x) and np.array_equal(targets, x.sum(1)) and not dealt.description.classes


def test_text_is_tokenized_as_transformers_does_and_sites_need_no_tokenizer(reviews, tiny_bert):
    from transformers import AutoTokenizer

    dealt = load(data={**reviews, "length": 5})
    expected = AutoTokenizer.from_pretrained(tiny_bert)(TEXTS, padding=True, truncation=True, max_length=5)
    assert list(dealt.train.names) == ["9", "10"]
    source = HuggingFace(test_fraction=0)
    site = source.open_site(reviews["path"], "site", 0)
    assert "film" not in json.dumps(site.summary())
    for examples in (
        site.split(dealt.description)[0],
        source.read_inputs(TEXTS, dealt.description).examples,
    ):
        inputs = everything(examples).inputs
        assert all(inputs[key].tolist() == expected[key] for key in ("input_ids", "attention_mask"))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_only_adapters_train_and_travel(reviews, tiny_bert, dtype):
    peft = pytest.importorskip("peft")
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    torch.manual_seed(0)
    base = AutoModelForSequenceClassification.from_pretrained(tiny_bert).to(dtype)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=2))
    result = fedopt.simulate(model=model, data=reviews, **STEP)
    trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
    experiment = build(result.config, load(data=reviews).description)
    assert trainable == 2 * 2 * 2 * 16 + 34
    assert experiment.payload()["up"] == trainable * experiment.problem.layout.dtype.itemsize
    for before, after in zip(model.parameters(), result.model.parameters(), strict=True):
        assert before.requires_grad or torch.equal(before, after)
    batch = AutoTokenizer.from_pretrained(tiny_bert)(TEXTS, padding=True, return_tensors="pt")
    loss = F.cross_entropy(model(**batch).logits, torch.tensor([1, 0] * 6))
    assert_same_state(result.model, stepped(model, loss), 1e-7 if dtype == torch.float64 else 5e-3)


def test_a_language_model_learns_the_next_token_however_it_is_asked(reviews, tiny_bert):
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

    quiet = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 2, "eos_token_id": 3}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=15, n_embd=8, n_layer=1, n_head=2, n_positions=8, **quiet))
    batch = AutoTokenizer.from_pretrained(tiny_bert)(TEXTS, padding=True, return_tensors="pt")
    batch = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask}
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    ways = [
        {"data": {**reviews, "next_token": True}, "partition": {"name": "iid", "clients": 1}},
        {"clients": [batch]},
        {"clients": [batch], "loss": "cross-entropy"},
    ]
    results = [fedopt.simulate(model=model, **way, **STEP) for way in ways]
    stepped(model, model(**batch).loss)
    for result in results:
        assert_same_state(result.model, model, 1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": "lable"}, r"data\.label.*Did you mean 'label'"),
        ({"client": "users"}, r"data\.client.*Did you mean 'user'"),
        ({"tokenizer_path": None}, r"data\.tokenizer"),
        ({"split": "dev"}, r"data\.split"),
        ({"path": "absent.parquet"}, "does not exist"),
    ],
)
def test_mistakes_are_named(reviews, change, message):
    with pytest.raises(fedopt.InputError, match=message):
        load(data={**reviews, **change})
