"""The `deployment` section: settings that only `fedopt server` reads."""

from pydantic import PositiveFloat

from fedopt.parts import Settings


class DeploymentSettings(Settings):
    patience: PositiveFloat = 600  # seconds to wait for a quorum of clients to connect
