"""The ServerApp: the engine and run folder of every other run, over Flower's Grid."""

from __future__ import annotations

import logging
import os
from contextlib import closing
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedopt.config.files import read_arguments
from fedopt.config.resolve import resolve
from fedopt.config.schema import Config
from fedopt.core.errors import FedoptError, SettingsError
from fedopt.flower.executor import FlowerExecutor
from fedopt.flower.records import words_in
from fedopt.flower.roster import Roster
from fedopt.runs.folder import RunFolder
from fedopt.runs.session import Result, Session
from fedopt.transport.host import Hosted, absentees, host_partitions, host_sites, site_source

log = logging.getLogger("flwr")


def server_app(config: str | os.PathLike[str]) -> ServerApp:
    """A ServerApp that runs the YAML file `config` on nodes that run `client_app`.

    Flower's run config may hold `settings` (KEY=VALUE words), `out` (the run folder) and `resume`.
    """
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        given = context.run_config
        out, resume = str(given.get("out", "")), given.get("resume", False)
        if not isinstance(resume, bool) or (resume and not out):
            raise SettingsError("resume: it is true or false, and needs `out`, the folder of the run")
        settings = read_arguments([str(config), *words_in(given, "settings")])
        settings["executor"] = "local"  # it places simulations, and Ray need not be installed here
        folder = Path(out or f"runs/flower-{context.run_id}")
        serve(grid, resolve(settings, folder if resume else None), folder, resume)

    return app


def serve(grid: Grid, config: Config, out: Path, resume: bool = False) -> Result:
    with closing(RunFolder(out.expanduser().absolute(), resume)) as folder:
        roster = Roster(grid, config)
        try:
            hosted = _host(config, roster)
            executor = FlowerExecutor(grid, roster, hosted.experiment)
            engine = hosted.experiment.engine(executor, hosted.test, hosted.validation)
            facts = {"sites": roster.names} if site_source(config) else {}
            result = Session(hosted.experiment, engine, folder, facts).run(progress=True)
        except FedoptError as error:
            roster.tell_of(error)
            raise
        if line := absentees(config, folder.path, executor.connected, roster.all_but):
            log.warning("%s", line)
        return result


def _host(config: Config, roster: Roster) -> Hosted:
    if (source := site_source(config)) is None:
        hosted = host_partitions(config)
        roster.names = [str(client) for client in range(hosted.population)]
        return hosted
    if (expected := config.deployment.clients) is None:
        raise SettingsError("deployment.clients: say how many sites bring their data to this run")
    sites = sorted(roster.wait(expected, expected, first=True).items())
    if len(sites) > expected:
        joined = ", ".join(name for name, _ in sites)
        raise SettingsError(f"deployment.clients: it is {expected}, and more sites have joined: {joined}")
    roster.names = [name for name, _ in sites]
    description = source.declared() or source.agree({name: roster.summaries[node] for name, node in sites})
    return host_sites(config, description, len(roster.names))
