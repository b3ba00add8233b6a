"""fedopt inside Flower: `server_app` and `client_app` run a config, and `Strategy` serves any ClientApp."""

from importlib.util import find_spec

if find_spec("flwr") is None:
    raise ModuleNotFoundError(
        "Flower is not installed. In fedopt's checkout: pip install '.[flower]'", name="flwr"
    )

from fedopt.flower.client import client_app
from fedopt.flower.server import server_app
from fedopt.flower.strategy import Strategy

__all__ = ["Strategy", "client_app", "server_app"]
