import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import fedopt
from fedopt.data.sources.mnist import FashionMNIST
from tests.data.helpers import everything, load

PLAY = "ANN:\nabcabcabcabcabc\n\nBob Jr:\nxyzxyzxyzxyz\n\nzzzz\n\nANN: cbacbacba\n\nA MUTE:\n\nEXTRA:\nq\n"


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
