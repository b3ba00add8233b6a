"""Methods on the public hooks equal plain torch loops, which are written here without fedopt."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedopt
from fedopt.core.usercode import load_file
from tests.effects.support import FORKED, ONE_CORE, THREADS, simulate
from tests.support import assert_same_state, random_clients

EXAMPLES = Path(__file__).parents[2] / "examples/methods"
CLIENTS = random_clients([9, 6, 12, 5, 12])
# Newcomers and returning clients share rounds.
COHORTS = [[0, 1, 2], [1, 2, 4], [0, 2, 3], [1, 3, 4]]
PATHS = [{"executor": FORKED}, {"executor": THREADS}, {"executor": ONE_CORE, "stack": False}]


class Listed(fedopt.Sampler, name="listed"):
    def sample(self, context):
        return COHORTS[context.round - 1]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)).double()


def run(method, model, rounds=4, **settings):
    plugin = EXAMPLES / f"{method['name'].removeprefix('my-')}.py"
    return simulate(
        model, rounds, CLIENTS, plugins=[plugin], algorithm=method, server={"sampler": "listed"}, **settings
    )


def batches(client):
    return zip(*(tensor.split(4) for tensor in CLIENTS[client]), strict=True)


def sgd(server, client, loss):
    local = copy.deepcopy(server)
    optimizer = torch.optim.SGD(local.parameters(), lr=0.1, momentum=0.5)
    for x, y in batches(client):
        optimizer.zero_grad()
        loss(local, x, y).backward()
        optimizer.step()
    return local


def average(server, models, weights):
    states = [model.state_dict() for model in models]
    server.load_state_dict(
        {k: sum(w * s[k] for w, s in zip(weights, states, strict=True)) / sum(weights) for k in states[0]}
    )


def sizes(cohort):
    return [len(CLIENTS[client][1]) for client in cohort]


def plain_moon():
    server, previous = network(), {}
    for cohort in COHORTS:
        for client in cohort:

            def loss(model, x, y, earlier=previous.get(client)):  # noqa: B008
                if earlier is None:
                    return F.cross_entropy(model(x), y)
                near, far = (
                    F.cosine_similarity(model[:2](x), m[:2](x).detach()).div(0.5).exp()
                    for m in (server, earlier)
                )
                return F.cross_entropy(model(x), y) - 2 * (near / (near + far)).log().mean()

            previous[client] = sgd(server, client, loss)
        average(server, [previous[client] for client in cohort], sizes(cohort))
    return server


def plain_feddyn(alpha=0.1):
    server, flat = network(), lambda model: torch.cat([p.flatten() for p in model.parameters()])
    h, own = 0, [torch.zeros_like(flat(server)) for _ in CLIENTS]
    for cohort in COHORTS:
        start, ends = flat(server).detach(), []
        for client in cohort:

            def loss(model, x, y, gradient=own[client], start=start):
                penalty = alpha / 2 * (flat(model) - start).square().sum() - gradient @ flat(model)
                return F.cross_entropy(model(x), y) + penalty

            ends.append(flat(sgd(server, client, loss)).detach())
            own[client] = own[client] - alpha * (ends[-1] - start)
        h = h - alpha / len(CLIENTS) * sum(end - start for end in ends)
        nn.utils.vector_to_parameters(sum(ends) / len(ends) - h / alpha, server.parameters())
    return server


METHODS = [({"name": "my-moon", "mu": 2}, plain_moon), ({"name": "my-feddyn", "alpha": 0.1}, plain_feddyn)]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("method", "oracle"), METHODS)
def test_moon_and_feddyn_equal_a_plain_loop(method, oracle, path):
    result, summary = run(method, network(), **path)
    assert ("stacked, up to" in summary) == path.get("stack", True)
    assert_same_state(result.model, oracle())


@pytest.mark.parametrize(("method", "oracle"), METHODS)
def test_their_state_resumes(method, oracle, tmp_path):
    run(method, network(), 2, out=tmp_path, executor={"memory_mib": 0})
    assert_same_state(run(method, network(), out=tmp_path, resume=True)[0].model, oracle())


@pytest.mark.parametrize("path", PATHS[:2])
def test_a_gan_equals_a_plain_loop(path, monkeypatch):
    monkeypatch.setattr(torch, "randn", lambda *shape: torch.arange(shape[0] * shape[1]).view(shape).sin())
    server = load_file(EXAMPLES / "gan.py").Pair(6).double()
    result, summary = run({"name": "my-gan"}, server, **path)
    assert "plain autograd, because the method has its own `client_train`" in summary
    for cohort in COHORTS:
        models = [copy.deepcopy(server) for _ in cohort]
        for client, model in zip(cohort, models, strict=True):
            for_generator, for_critic = (torch.optim.Adam(net.parameters()) for net in model.children())
            for real, _ in batches(client):
                fake, ones = model.generator(torch.randn(len(real), 8).double()), real.new_ones(len(real), 1)
                bce = F.binary_cross_entropy_with_logits
                model.zero_grad()
                (bce(model.critic(real), ones) + bce(model.critic(fake.detach()), 0 * ones)).backward()
                for_critic.step()
                model.zero_grad()
                bce(model.critic(fake), ones).backward()
                for_generator.step()
        average(server, models, sizes(cohort))
    assert_same_state(result.model, server)


def test_a_gans_noise_follows_the_seed_on_any_workers():
    model = load_file(EXAMPLES / "gan.py").Pair(6).double()
    first, *others = (run({"name": "my-gan"}, model, **path)[0].model for path in PATHS)
    for other in others:
        assert_same_state(other, first)
    assert not torch.equal(
        run({"name": "my-gan"}, model, seed=1)[0].model.critic[1].bias, first.critic[1].bias
    )
