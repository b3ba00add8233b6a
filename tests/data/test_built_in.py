import functools
import gzip
import hashlib
import struct
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import fedopt
from fedopt.data.sources.mnist import FILES, MNIST, FashionMNIST
from tests.data.helpers import everything, load

PIXELS = np.random.default_rng(0).integers(256, size=(20, 28, 28), dtype=np.uint8)
LABELS = np.arange(20, dtype=np.uint8) % 10
PLAY = "ANN:\nabcabcabcabcabc\n\nBob Jr:\nxyzxyzxyzxyz\n\nzzzz\n\nANN: cbacbacba\n\nA MUTE:\n\nEXTRA:\nq\n"


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    (folder := tmp_path / "mirror").mkdir()
    for name, values in zip(FILES, (PIXELS, LABELS) * 2, strict=True):
        header = struct.pack(f">3xB{values.ndim}I", values.ndim, *values.shape)
        (folder / name).write_bytes(gzip.compress(b"\0\0\x08" + header[3:] + values.tobytes()))
    handler = functools.partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        sums = [hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in FILES]
        monkeypatch.setattr(MNIST, "url", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(MNIST, "checksums", sums)
        monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


def test_a_download_is_cached(mirror):
    load(data="mnist")
    for file in mirror.iterdir():
        file.unlink()
    placed = load(data="mnist").to(torch.device("cpu"), torch.float64)
    images, labels, _ = everything(placed.train.examples)
    assert np.abs(images[:, 0].numpy() - PIXELS / 255).max() < 1e-15 and labels.tolist() == LABELS.tolist()


def test_a_changed_download_is_refused(mirror):
    (mirror / FILES[0]).write_bytes((mirror / FILES[0]).read_bytes()[:500])
    with pytest.raises(fedopt.InputError, match=r"(?s)SHA256.*data\.path"):
        load(data="mnist")
    with pytest.raises(fedopt.InputError, match=f"cannot read .*{FILES[0]}"):
        load(data={"name": "mnist", "path": mirror})


@pytest.mark.skipif(not FashionMNIST.installed.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist():
    dealt = load(data="fashion-mnist")
    assert np.bincount(dealt.labels).tolist() == [6000] * 10
    assert everything(dealt.test).inputs.mean() == pytest.approx(0.2868, abs=1e-4)


def test_synthetic_clients_each_have_their_own_linear_rule():
    def examples(clients, **settings):
        size = {"clients": clients, "size": 3000 // clients, "features": 4, "test_fraction": 0}
        return everything(load(data={"name": "synthetic", **size, **settings}).train.examples)[:2]

    def fit(x, y):
        return LogisticRegression(C=1e3, solver="newton-cg").fit(x, y).score(x, y)

    np.testing.assert_allclose(examples(1)[0].var(0), np.arange(1, 5) ** -1.2, rtol=0.1)
    assert min(fit(*examples(1)), fit(*examples(30, iid=True))) > 0.98 and fit(*examples(30)) < 0.6


def test_beta_spreads_the_clients_features():
    def spread(beta):
        dealt = load(data={"name": "synthetic", "clients": 300, "size": 2, "beta": beta})
        return everything(dealt.train.examples).inputs.mean(1).std()

    assert spread(0) < 0.2 and spread(2) == pytest.approx(2, rel=0.15)


@pytest.mark.parametrize("text", [PLAY, "\ufeff" + PLAY.replace("\n", " \r\n")])
def test_speakers(tmp_path, text):
    (path := tmp_path / "play.txt").write_bytes(text.encode())
    dealt = load(data={"name": "speakers", "path": path, "length": 5, "min_characters": 10})

    def spelled(ids):
        return "".join(dealt.description.classes[i] for i in ids.flatten())

    assert list(dealt.train.names) == ["ANN", "Bob Jr"]
    ann = everything(dealt.train.examples, dealt.train.share(0))
    assert (spelled(ann.inputs), spelled(ann.targets)) == ("abcabcabcabcabc\ncbac", "bcabcabcabcabc\ncbacb")
    assert spelled(everything(dealt.test).targets) == "acba\nz\nzzz"
    with pytest.raises(fedopt.InputError, match="min_characters"):
        load(data={"name": "speakers", "path": path})


def test_balanced_class_weights_on_a_named_set():
    counts = np.bincount(load(data="synthetic").labels, minlength=10)
    balanced, listed = (
        fedopt.simulate(data="synthetic", model="linear", rounds=1, loss={"class_weights": weights}).model
        for weights in ("balanced", counts.sum() / (10 * counts))
    )
    torch.testing.assert_close(balanced.state_dict(), listed.state_dict())
