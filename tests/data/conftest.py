import pytest

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] good fine bad awful film very my password card parcel"


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    """The library, offline and with a cache of its own."""
    module = pytest.importorskip("datasets")
    monkeypatch.setattr(module.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(module.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return module


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    """A folder that stands in for a pretrained model and its tokenizer."""
    transformers = pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("bert")
    (folder / "vocab.txt").write_text(WORDS.replace(" ", "\n"))
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    quiet = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(vocab_size=len(WORDS.split()), initializer_range=0.3, **sizes, **quiet)
    transformers.BertModel(config).save_pretrained(folder)
    return folder
