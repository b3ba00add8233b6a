"""The built-in sets, from small files of their real formats on a local server."""

import functools
import gzip
import hashlib
import io
import json
import struct
import tarfile
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch

import fedopt
from fedopt.data.sources import leaf
from fedopt.data.sources.cifar import Cifar10, Cifar100
from fedopt.data.sources.mnist import EMNIST, FILES, MNIST
from tests.data.helpers import everything, load

GREY = np.random.default_rng(0).integers(256, size=(24, 1, 28, 28), dtype=np.uint8)
COLOUR = np.random.default_rng(1).integers(256, size=(24, 3, 32, 32), dtype=np.uint8)
LABELS = np.arange(24, dtype=np.uint8) % 10


def idx(values):
    return gzip.compress(
        struct.pack(f">3sB{values.ndim}I", b"\0\0\x08", values.ndim, *values.shape) + values.tobytes()
    )


def tar(folder, files):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"{folder}/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def records(rows, *labels):
    return np.column_stack([*(own[rows] for own in labels), COLOUR[rows].reshape(-1, 3072)]).tobytes()


def names(word, count):
    return "".join(f"{word}{number}\n" for number in range(count)).encode() + b"\n"


def emnist():
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for split, labels in (("balanced", LABELS), ("letters", LABELS + 1)):
            for side, rows in (("train", slice(20)), ("test", slice(20, 24))):
                start = f"gzip/emnist-{split}-{side}"
                archive.writestr(f"{start}-images-idx3-ubyte.gz", idx(GREY[rows, 0].transpose(0, 2, 1)))
                archive.writestr(f"{start}-labels-idx1-ubyte.gz", idx(labels[rows]))
    return packed.getvalue()


CIFAR10 = {f"data_batch_{n + 1}.bin": records(slice(4 * n, 4 * n + 4), LABELS) for n in range(5)}
CIFAR10 |= {"test_batch.bin": records(slice(20, 24), LABELS), "batches.meta.txt": names("thing", 10)}
CIFAR100 = {
    "train.bin": records(slice(20), LABELS // 5, LABELS),
    "test.bin": records(slice(20, 24), LABELS // 5, LABELS),
    "fine_label_names.txt": names("fine", 100),
    "coarse_label_names.txt": names("coarse", 20),
}
SERVED = {
    **dict(zip(FILES, map(idx, (GREY[:20, 0], LABELS[:20], GREY[20:, 0], LABELS[20:])), strict=True)),
    "cifar-10-binary.tar.gz": tar("cifar-10-batches-bin", CIFAR10),
    "cifar-100-binary.tar.gz": tar("cifar-100-binary", CIFAR100),
    "gzip.zip": emnist(),
}


@pytest.fixture(autouse=True)
def mirror(tmp_path, monkeypatch):
    (folder := tmp_path / "mirror").mkdir()
    for name, content in SERVED.items():
        (folder / name).write_bytes(content)
    sums = {name: hashlib.sha256(content).hexdigest() for name, content in SERVED.items()}
    monkeypatch.setattr(MNIST, "checksums", [sums[name] for name in FILES])
    for source in (Cifar10, Cifar100, EMNIST):
        monkeypatch.setattr(source, "checksum", sums[getattr(source, "archive", "gzip.zip")])
    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for source in (MNIST, Cifar10, Cifar100, EMNIST):
            monkeypatch.setattr(source, "url", f"http://127.0.0.1:{server.server_port}/")
        yield folder
        server.shutdown()


def assert_holds(examples, pixels, labels):
    inputs, targets, _ = everything(examples.to(torch.device("cpu"), torch.float64))
    assert np.abs(inputs.numpy() - pixels / 255).max() < 1e-15 and targets.tolist() == labels.tolist()


@pytest.mark.parametrize(
    ("data", "pixels", "labels", "classes", "last"),
    [
        ({"name": "mnist"}, GREY, LABELS, 10, "9"),
        ({"name": "cifar10"}, COLOUR, LABELS, 10, "thing9"),
        ({"name": "cifar100"}, COLOUR, LABELS, 100, "fine99"),
        ({"name": "cifar100", "labels": "coarse"}, COLOUR, LABELS // 5, 20, "coarse19"),
        ({"name": "emnist"}, GREY, LABELS, 47, "t"),
        ({"name": "emnist", "split": "letters"}, GREY, LABELS, 26, "z"),
    ],
)
def test_a_download_is_cached_and_can_be_given_as_a_path(mirror, data, pixels, labels, classes, last):
    load(data=data)
    moved = mirror.rename(mirror.with_name("moved"))
    for dealt in (load(data=data), load(data={**data, "path": moved})):
        assert_holds(dealt.train.examples, pixels[:20], labels[:20])
        assert_holds(dealt.test, pixels[20:], labels[20:])
        assert (dealt.description.outputs, dealt.description.classes[-1]) == (classes, last)
    pooled = load(data={**data, "pool_test": True})
    assert_holds(pooled.train.examples, pixels, labels)
    assert pooled.test is None


@pytest.mark.parametrize(
    ("name", "file"), [("mnist", FILES[0]), ("cifar10", "cifar-10-binary.tar.gz"), ("emnist", "gzip.zip")]
)
def test_a_changed_download_is_refused(mirror, name, file):
    (mirror / file).write_bytes(SERVED[file][:500])
    with pytest.raises(fedopt.InputError, match=r"(?s)SHA256.*data\.path"):
        load(data=name)
    with pytest.raises(fedopt.InputError, match="cannot read "):
        load(data={"name": name, "path": mirror})


def test_unpacked_archives_are_read_and_pickles_are_not(mirror, tmp_path):
    with tarfile.open(mirror / Cifar10.archive) as cifar, zipfile.ZipFile(mirror / "gzip.zip") as letters:
        cifar.extractall(tmp_path, filter="data")
        letters.extractall(tmp_path)
    assert_holds(load(data={"name": "cifar10", "path": tmp_path}).test, COLOUR[20:], LABELS[20:])
    assert_holds(load(data={"name": "emnist", "path": tmp_path}).test, GREY[20:], LABELS[20:])
    (tmp_path / Cifar10.unpacked / "test_batch.bin").write_bytes(CIFAR10["test_batch.bin"][:-1])
    with pytest.raises(fedopt.InputError, match=r"test_batch\.bin is cut short"):
        load(data={"name": "cifar10", "path": tmp_path})
    (pickled := tmp_path / "python.tar.gz").write_bytes(tar("cifar-10-batches-py", {"data_batch_1": b"."}))
    with pytest.raises(fedopt.InputError, match="is a pickle"):
        load(data={"name": "cifar10", "path": pickled})


def test_a_built_in_set_is_normalised_by_its_training_pictures():
    pictures = everything(load(data={"name": "cifar10", "normalize": True}).train.examples).inputs
    np.testing.assert_allclose(torch.std_mean(pictures, (0, 2, 3)), [[1] * 3, [0] * 3], atol=1e-3)


def write_leaf(root, **sides):
    for side, files in sides.items():
        (root / side).mkdir(parents=True)
        for number, users in enumerate(files):
            data = {user: {"x": x, "y": y} for user, (x, y) in users.items()}
            content = {
                "users": list(users),
                "num_samples": [len(y) for _, y in users.values()],
                "user_data": data,
            }
            (root / side / f"all_data_{number}_{side}_9.json").write_text(json.dumps(content))
    return {"name": "leaf", "path": root}


def writer(start, stop):
    return (GREY[start:stop].reshape(-1, 784) / 255).tolist(), LABELS[start:stop].tolist()


def test_femnist_has_a_client_for_each_writer_and_is_cached_by_content(tmp_path, monkeypatch):
    monkeypatch.setattr(leaf, "WORTH_CACHING", 0)
    train = [{"f2": writer(0, 5), "f1": writer(5, 12)}, {"f3": writer(12, 18)}]
    data = write_leaf(
        tmp_path / "femnist/data", train=train, test=[{"f2": writer(18, 21), "new": writer(21, 24)}]
    )
    load(data=data)
    next((tmp_path / "cache/leaf").iterdir()).write_bytes(b"damaged")
    load(data=data)
    with monkeypatch.context() as patch:
        patch.delattr(leaf, "_parse")
        dealt = load(data={**data, "path": tmp_path / "femnist"})
    assert list(dealt.train.names) == ["f1", "f2", "f3"]
    assert_holds(dealt.train.examples.select(dealt.train.share(0)), GREY[5:12], LABELS[5:12])
    assert_holds(dealt.local_test.examples.select(dealt.local_test.share(1)), GREY[18:21], LABELS[18:21])
    assert_holds(dealt.test, GREY[21:], LABELS[21:])
    (file := next((data["path"] / "test").iterdir())).write_text(file.read_text().replace('"new"', '"f3"'))
    assert load(data=data).test is None


def test_shakespeare_trains_and_predicts_the_next_character(tmp_path):
    text = "abc" * 30
    role = [text[at : at + 8] for at in range(60)], list(text[8:68])
    data = write_leaf(tmp_path, train=[{"LEAR": role, "FOOL": role}], test=[{"LEAR": role}])
    client = {"optimizer": {"name": "adam", "lr": 0.05}}
    model = {"name": "lstm", "hidden": 16, "layers": 1}
    result = fedopt.simulate(data=data, model=model, algorithm="fedavg", client=client, rounds=12)
    assert fedopt.predict(result, ["bcabcabcabca", "abcabcab"])["prediction"].tolist() == ["b", "c"]


def test_synthetic_labels_written_as_floats_are_classes(tmp_path):
    user = [[0.5, -2.0], [3.0, 1.0]], [0.0, 2.0]
    dealt = load(data=write_leaf(tmp_path, train=[{"0": user}], test=[{"0": user}]))
    assert everything(dealt.train.examples).inputs.tolist() == user[0] and dealt.description.outputs == 3


@pytest.mark.parametrize(
    ("user", "message"),
    [
        (([[1.0], [2.0]], [0]), "2 inputs and 1 labels"),
        (([[1.0], [2.0, 3.0]], [0, 1]), "equally many finite numbers"),
        (([[None]], [0]), "a null"),
        (([["1467810369", "Mon Apr 06", "NO_QUERY", "someone", "a tweet"]], [0]), "Sent140"),
        ((["000001.jpg"], [1]), "CelebA"),
        ((1, 2), "as LEAF's JSON"),
    ],
)
def test_other_content_is_refused_by_name(tmp_path, user, message):
    (tmp_path / "train").mkdir()
    (tmp_path / "train/a.json").write_text(json.dumps({"user_data": {"u": {"x": user[0], "y": user[1]}}}))
    with pytest.raises(fedopt.InputError, match=message):
        load(data={"name": "leaf", "path": tmp_path})
