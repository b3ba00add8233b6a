from pathlib import Path

from fedopt.flower import client_app, server_app

CONFIG = Path(__file__).with_name("experiment.yaml")

server = server_app(CONFIG)
client = client_app(CONFIG)
