"""A resident client: it dials out, and dials again until the run ends."""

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
from fedopt.transport.credentials import Credentials
from fedopt.transport.settings import Own
from fedopt.transport.stream import (
    GRPC_OPTIONS,
    LARGEST_DOWN,
    PROTOCOL,
    SERVICE,
    Closed,
    ProtocolError,
    Stream,
)
from fedopt_client.call import Call
from fedopt_client.diagnosis import Proxy, diagnose
from fedopt_client.state import AcceptedStudy, claim_folder, default_folder, entry
from fedopt_client.worker import Worker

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
    """Any number can run on one event loop. Without credentials it speaks plaintext."""

    def __init__(
        self,
        server: str,
        name: str,
        credentials: Credentials | None,
        own: Own,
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
        self._hello = pb.Hello(protocol=PROTOCOL, name=name, partition=own.partition, wants_model=bool(save))
        if save is not None:
            if save.exists():
                raise InputError(f"{save} exists already. Choose another --save.")
            claim_folder(save.parent, "--save")
        folder = claim_folder(state or default_folder(), "--state")
        # The default folder serves all of a user's studies, and a built-in data set needs no guarding.
        record = entry(folder, f"{name}-study", server) if state and own.data else None
        self._worker = Worker(name, own, folder, save, AcceptedStudy(record, new_study))
        self._welcomed = False  # in the current call
        self._trouble: str | None = "at first"  # what was last said to be wrong

    async def run(self) -> None:
        """Returns when the run has ended well."""
        with closing(self._worker):
            pause, since = FIRST_PAUSE, time.monotonic()
            while (finish := await self._attempt()) is None:
                if self._welcomed:
                    pause, since = FIRST_PAUSE, time.monotonic()
                else:
                    await self._explain(time.monotonic() - since)
                await asyncio.sleep(pause * random.SystemRandom().uniform(0.5, 1))
                pause = min(2 * pause, LONGEST_PAUSE)
        self._worker.finish(finish)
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

            try:
                return await Call(Stream(pb.Down, call.read, write), self._worker, self._greeted).run(
                    self._hello
                )
            except ProtocolError as error:
                raise RunError(f"the server broke the protocol: {printable(str(error))}") from None
            except (Closed, grpc.aio.AioRpcError):
                await self._heed(await call.code(), printable(await call.details() or ""))
        return None

    def _channel(self) -> grpc.aio.Channel:
        target, own = f"dns:///{self._server}", self._credentials
        options = (*OPTIONS, ("grpc.enable_http_proxy", int(self._proxy is not None)))
        if own is None:
            return grpc.aio.insecure_channel(target, options)
        proof = grpc.ssl_channel_credentials(own.authority, own.key, own.certificate)
        return grpc.aio.secure_channel(target, proof, options)

    def _greeted(self) -> None:
        if self._trouble is not None:
            log.info("connected to %s", self._server)
        self._welcomed, self._trouble = True, None

    async def _heed(self, code: grpc.StatusCode, reason: str) -> None:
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
        if self._trouble != cause:
            self._trouble = cause
            log.warning(
                "%s. Is it running?%s Trying again for %.0f s.", message, advice, self._patience - waited
            )
