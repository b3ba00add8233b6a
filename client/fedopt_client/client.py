"""A deployed client: it connects to the server, and reconnects until the run ends."""

from __future__ import annotations

import asyncio
import logging
import random
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import grpc

from fedopt.core.errors import InputError, RunError, SettingsError
from fedopt.core.text import printable
from fedopt.transport import federation_pb2 as pb
from fedopt.transport.addresses import NAME_RULE, is_name, split_address
from fedopt.transport.codec import ProtocolError
from fedopt.transport.credentials import Credentials
from fedopt.transport.settings import ClientOptions
from fedopt.transport.stream import GRPC_OPTIONS, LARGEST_DOWN, PROTOCOL, SERVICE, Stream, StreamClosed
from fedopt_client.call import ServerCall
from fedopt_client.diagnosis import Proxy, diagnose
from fedopt_client.runner import TaskRunner
from fedopt_client.state import AcceptedStudy, claim_folder, default_folder, path_for

log = logging.getLogger(__name__)

OPTIONS = (
    *GRPC_OPTIONS,
    ("grpc.max_receive_message_length", LARGEST_DOWN),
    ("grpc.use_local_subchannel_pool", 1),  # a connection of its own, without gRPC's long back-off
    ("grpc.enable_retries", 0),
    ("grpc.service_config_disable_resolution", 1),
)
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 2.0
FROM_PROTOCOL_1 = "install the same fedopt on both"  # its servers do not say which side is behind
REFUSALS = (
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNIMPLEMENTED,
)


class Client:
    """Any number can run on one event loop. The arguments are the options of `fedopt client`.

    Without `credentials` it speaks plaintext.
    """

    def __init__(
        self,
        server: str,
        name: str,
        credentials: Credentials | None,
        options: ClientOptions,
        state: Path | None = None,
        patience: float = 600,
        save: Path | None = None,
        new_study: bool = False,
    ) -> None:
        if not is_name(name):
            raise SettingsError(f"--name: {name!r} cannot be used: {NAME_RULE}")
        self._host, self._port = split_address(server, "--server")
        self._server, self._credentials, self._patience = server, credentials, patience
        self._proxy = Proxy.towards(self._host)
        self._hello = pb.Hello(
            protocol=PROTOCOL, name=name, partition=options.partition, wants_model=bool(save)
        )
        if save is not None:
            if save.exists():
                raise InputError(f"{save} exists already. Choose another --save.")
            claim_folder(save.parent, "--save")
        folder = claim_folder(state or default_folder(), "--state")
        # The default folder serves all of a user's studies, and a built-in data set needs no protection.
        study_file = path_for(folder, f"{name}-study", server) if state and options.data else None
        self._runner = TaskRunner(name, options, folder, save, AcceptedStudy(study_file, new_study))
        self._welcomed = False  # in the current call
        self._last_cause: str | None = ""  # of a failed call, as last logged; None once connected

    async def run(self) -> None:
        """Returns when the run has ended well."""
        with closing(self._runner):
            pause, since = FIRST_PAUSE, time.monotonic()
            while (finish := await self._attempt()) is None:
                if self._welcomed:
                    pause, since = FIRST_PAUSE, time.monotonic()
                else:
                    await self._explain(time.monotonic() - since)
                await asyncio.sleep(pause * random.SystemRandom().uniform(0.5, 1))
                pause = min(2 * pause, LONGEST_PAUSE)
        self._runner.finish(finish)
        if finish.failure:
            raise RunError(f"the run has failed: {printable(finish.failure)}")
        log.info("the run has ended")

    async def _attempt(self) -> pb.Finish | None:
        self._welcomed = False
        async with self._channel() as channel:
            call: Any = channel.stream_stream(f"/{SERVICE}/Join")()

            async def write(frame: bytes) -> None:
                with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # the next read says why
                    await call.write(frame)

            stream = Stream(pb.Down, call.read, write)
            try:
                return await ServerCall(stream, self._runner, self._on_welcome).run(self._hello)
            except ProtocolError as error:
                raise RunError(f"the server broke the protocol: {printable(str(error))}") from None
            except (StreamClosed, grpc.aio.AioRpcError):
                await self._raise_if_final(await call.code(), printable(await call.details() or ""))
        return None

    def _channel(self) -> grpc.aio.Channel:
        target, credentials = f"dns:///{self._server}", self._credentials
        options = (*OPTIONS, ("grpc.enable_http_proxy", int(self._proxy is not None)))
        if credentials is None:
            return grpc.aio.insecure_channel(target, options)
        tls = grpc.ssl_channel_credentials(credentials.authority, credentials.key, credentials.certificate)
        return grpc.aio.secure_channel(target, tls, options)

    def _on_welcome(self) -> None:
        if self._last_cause is not None:
            log.info("connected to %s", self._server)
        self._welcomed, self._last_cause = True, None

    async def _raise_if_final(self, code: grpc.StatusCode, reason: str) -> None:
        """Raise if the call ended for a reason that trying again cannot mend."""
        if code in REFUSALS:
            reason = reason.replace(FROM_PROTOCOL_1, "upgrade fedopt on the server")
            raise InputError(f"the server refused this client: {reason}")
        if code == grpc.StatusCode.ALREADY_EXISTS:
            raise RunError(f"{reason}, so this one stops. Give each client a name of its own.")
        if code == grpc.StatusCode.INVALID_ARGUMENT:
            log.warning("the server cut this client off: %s", reason)
            await asyncio.sleep(LONGEST_PAUSE)

    async def _explain(self, waited: float) -> None:
        host, proxy = self._host, self._proxy
        cause = await asyncio.to_thread(diagnose, self._server, host, self._port, self._credentials, proxy)
        message = f"cannot reach the server at {self._server} ({cause})"
        advice = f" {proxy.advice(host)}." if proxy else ""
        if waited >= self._patience:
            raise RunError(
                f"{message} after {self._patience:g} s. Check that it runs, and the address.{advice}"
            )
        if self._last_cause != cause:
            self._last_cause = cause
            log.warning(
                "%s. Is it running?%s Trying again for %.0f s.", message, advice, self._patience - waited
            )
