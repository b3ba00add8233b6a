"""Names, defaults and refusals."""

import pytest

import fedopt
from fedopt.config.files import read_arguments
from fedopt.config.resolve import resolve
from tests.optim.helpers import train

PRIVATE = "privacy.epsilon=8 privacy.delta=1.0e-5 privacy.clip=1"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("client.optimizer=lbfgs", "client.optimizer: lbfgs is for the server only"),
        ("client.optimizer=fista", "client.optimizer: fista is for the server only"),
        ("server.optimizer=delta-sgd", "server.optimizer: delta-sgd is for the client only"),
        ("server.optimizer=lbfgs", "Use algorithm=fedsgd"),
        ("server.optimizer=polyak", "Use algorithm=fedsgd"),
        ("server.optimizer=proximal", "Use algorithm=fedsgd"),
        ("algorithm=fedsgd server.optimizer=lbfgs server.aggregator=ida", "exact gradient"),
        ("algorithm=fedsgd server.optimizer=lbfgs compression=int8", "exact gradient"),
        ("server.optimizer=adgd server.clients_per_round=2", "needs all 4 clients"),
        ("algorithm=fedsgd client.optimizer=adam", "client.optimizer: it would do nothing"),
        ("algorithm=fedsgd client.svrg=true", "client.svrg: it would do nothing"),
        ("client.optimizer=l4 loss=one-class-svm", "l4 needs a positive one"),
        ("client.optimizer=polyak loss=one-class-svm", "polyak would stop"),
        ("client.optimizer=adgd client.schedule=cosine", "takes no schedule"),
        ("client.schedule=invscaling client.schedule.clock=step", "needs client.steps"),
        ("client.schedule=cosine client.schedule.clock=local-step", "client.schedule.length"),
        ("server.schedule=cosine server.schedule.clock=step", "one step a round"),
        ("server.schedule=cosine server.schedule.warmup=2", "server.schedule.warmup"),
        ("server.schedule=cosin", "Did you mean 'cosine'"),
        ("server.averaging.last=2 server.averaging.decay=0.9", "takes no `power` or `decay`"),
        ("server.early_stopping=true", "no validation data"),
        ("server.early_stopping.monitor=test_accuracy", "must not steer training"),
        ("client.optimizer=torch.optim.NAdan", "Did you mean 'nadam'"),
        ("client.optimizer=torch.optim.lr_scheduler", "torch.optim has no optimizer"),
        ("client.optimizer=torch.optim.Optimizer", "torch.optim has no optimizer"),
        ("client.optimizer=os.getcwd", "unknown optimizer"),
        ("client.optimizer=nadam client.optimizer.beta=0.5", "Did you mean 'betas'"),
        ("client.optimizer=nadam client.optimizer.eps=-1", "Invalid epsilon"),
        ("client.optimizer=torch.optim.LBFGS", "Use server.optimizer=lbfgs"),
        ("client.optimizer=torch.optim.SparseAdam", "dense gradients"),
        ("client.optimizer=torch.optim.Muon", "client.optimizer: torch.optim"),
        (f"algorithm=fedsgd server.optimizer=polyak {PRIVATE}", "reads the clients' loss"),
        (f"client.schedule=adaptive {PRIVATE}", "keeps train_loss from the server"),
    ],
)
def test_refused_with_the_reason(words, message):
    with pytest.raises(fedopt.SettingsError, match=message):
        train(**read_arguments(words.split()))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"server": {"early_stopping": True}, "evaluate_every": 0}, "never measures"),
        ({"server": {"early_stopping": {"monitor": "validation_acuracy"}}}, "'validation_accuracy'"),
    ],
)
def test_a_figure_that_never_comes_is_refused(settings, message):
    with pytest.raises(fedopt.SettingsError, match=message):
        fedopt.simulate(data={"name": "digits", "validation": 0.1}, model="linear", **settings)


def test_each_side_has_its_own_default_rate():
    config = resolve({"client": {"optimizer": "adam"}, "server": {"optimizer": "adam"}})
    assert (config.client.optimizer.lr, config.server.optimizer.lr) == (0.001, 0.003)
    assert resolve({"server": {"optimizer": {"name": "adam", "lr": 0.001}}}).server.optimizer.lr == 0.001


def test_lbfgs_takes_every_client_by_default():
    config = resolve({"algorithm": "fedsgd", "server": {"optimizer": "lbfgs"}})
    assert config.server.cohort_size(250) == 250


def test_torch_classes_take_numbers_as_typed():
    optimizer = resolve({"client": {"optimizer": {"name": "RAdam", "eps": "1e-6"}}}).client.optimizer
    assert optimizer.dump() == {"name": "torch", "type": "RAdam", "lr": 0.001, "eps": 1e-6}
