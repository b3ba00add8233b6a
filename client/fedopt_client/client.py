"""A deployed client: it calls the server until the study ends or, if it stays, for good."""

from __future__ import annotations

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import grpc

from fedopt.core.errors import InputError, RunError, SettingsError
from fedopt.core.text import printable
from fedopt.transport import federation_pb2 as pb
from fedopt.transport import logs
from fedopt.transport.addresses import NAME_RULE, is_name, split_address
from fedopt.transport.audit import AuditLog
from fedopt.transport.cancel_scope import CancelScope
from fedopt.transport.codec import ProtocolError
from fedopt.transport.credentials import Credentials
from fedopt.transport.policy_file import PolicyFile
from fedopt.transport.settings import ClientOptions, default_state_folder
from fedopt.transport.stream import GRPC_OPTIONS, LARGEST_DOWN, PROTOCOL, SERVICE, Stream, StreamClosed
from fedopt_client.call import ServerCall
from fedopt_client.diagnosis import Proxy, diagnose
from fedopt_client.renewal import RenewableCredentials
from fedopt_client.runner import TaskRunner
from fedopt_client.saved_models import SavedModels
from fedopt_client.state import AcceptedStudy, claim_folder, path_for

log = logging.getLogger(__name__)

OPTIONS = (
    *GRPC_OPTIONS,
    ("grpc.max_receive_message_length", LARGEST_DOWN),
    ("grpc.use_local_subchannel_pool", 1),  # a connection of its own, without gRPC's long back-off
    ("grpc.enable_retries", 0),
    ("grpc.service_config_disable_resolution", 1),
)
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 2.0
STANDING_PAUSE = 0.5  # the longest between two calls of a client that waits for the next study
DIAGNOSIS_SECONDS = 30  # how often such a client asks why it gets no answer
WATCH_SECONDS = 0.5  # between two looks at the policy and the certificate
FROM_PROTOCOL_1 = "install the same fedopt on both"  # its servers do not say which side is behind
REFUSALS = (
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNIMPLEMENTED,
)

T = TypeVar("T")


class _CallAgain(Exception):
    """The policy has changed, or the certificate has expired."""


class Client:
    """Any number can run on one event loop. The arguments are the options of `fedopt client`.

    Without `credentials` it speaks plaintext. `policy` replaces that of the `options`. `alone` says that no
    other thread of the process computes.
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
        *,
        policy: PolicyFile | None = None,
        stay: bool = False,
        audit: Path | None = None,
        alone: bool = True,
    ) -> None:
        if not is_name(name):
            raise SettingsError(f"--name: {name!r} cannot be used: {NAME_RULE}")
        self._host, self._port = split_address(server, "--server")
        self._server, self._patience = server, patience
        self._tls = None if credentials is None else RenewableCredentials(credentials)
        self._proxy, self._policy = Proxy.towards(self._host), policy
        self._hello = pb.Hello(
            protocol=PROTOCOL, name=name, partition=options.partition, wants_model=bool(save), stays=stay
        )
        saved = None if save is None else SavedModels(save, stay)
        folder = claim_folder(state or default_state_folder(), "--state")
        audit = (audit or folder / f"{name}-audit.jsonl").expanduser()
        claim_folder(audit.parent, "--audit")
        self._audit = AuditLog(audit)
        # The default folder serves all of a user's studies, and a built-in data set needs no protection.
        study_file = path_for(folder, f"{name}-study", server) if state and options.data is not None else None
        accepted = None if stay else AcceptedStudy(study_file, new_study)

        def in_force() -> ClientOptions:
            rules = options.policy if policy is None else policy.policy
            return replace(options, policy=rules, credentials=self._credentials, state=folder)

        self._runner = TaskRunner(name, in_force, folder, saved, accepted, alone)
        self._answered = False  # in the current call
        self._ever_answered = False
        self._last_cause: str | None = ""  # of a failed call, as last logged; None once connected
        self._diagnosed = -float("inf")
        self._call_scope = CancelScope()

    @property
    def _credentials(self) -> Credentials | None:
        return None if self._tls is None else self._tls.current

    async def run(self) -> None:
        """Returns when the study has ended well. A client that stays only ever raises."""
        with closing(self._runner):
            while self._hello.stays:
                self._conclude(await self._until_done(ServerCall.run))
                await asyncio.sleep(STANDING_PAUSE)
            if failure := self._conclude(await self._until_done(ServerCall.run)):
                raise RunError(failure)

    async def dry_run(self) -> str:
        """What the server's study would take from this site. It raises if the site would refuse."""
        self._hello.dry_run, self._hello.stays = True, False
        with closing(self._runner):
            return await self._until_done(ServerCall.dry_run)

    async def _until_done(self, converse: Callable[[ServerCall], Awaitable[T]]) -> T:
        watching = asyncio.create_task(self._watch())
        try:
            pause, since = FIRST_PAUSE, time.monotonic()
            while (outcome := await self._attempt(converse)) is None:
                if self._answered:
                    pause, since = FIRST_PAUSE, time.monotonic()
                else:
                    await self._explain(time.monotonic() - since)
                await asyncio.sleep(pause * random.SystemRandom().uniform(0.5, 1))
                pause = min(2 * pause, STANDING_PAUSE if self._hello.stays else LONGEST_PAUSE)
            return outcome
        finally:
            watching.cancel()

    def _conclude(self, finish: pb.Finish) -> str:
        """Returns the study's failure, if it has failed."""
        self._runner.finish(finish)
        failure = finish.failure and f"the run has failed: {printable(finish.failure)}"
        stays, known = self._hello.stays, self._audit.study == finish.run
        if known:
            outcome = "failed" if failure else "stopped" if finish.stopped else "finished"
            self._audit.record("ended", outcome=outcome)
        ending = "the server has stopped the study for good" if finish.stopped else "the run has ended"
        if stays and known:
            (log.warning if failure else log.info)("%s. Waiting for the next study.", failure or ending)
        elif not (stays or failure):
            log.info("%s", ending)
        if stays:
            self._audit.end()
            logs.context.study = ""
        return failure

    async def _attempt(self, converse: Callable[[ServerCall], Awaitable[T]]) -> T | None:
        self._answered = False
        while self._policy is not None and self._policy.edited():
            await asyncio.sleep(FIRST_PAUSE)
        async with self._channel() as channel:
            call: Any = channel.stream_stream(f"/{SERVICE}/Join")()

            async def write(frame: bytes) -> None:
                with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # the next read says why
                    await call.write(frame)

            stream = Stream(pb.Down, call.read, write)
            try:
                async with self._call_scope.open():
                    return await converse(
                        ServerCall(stream, self._hello, self._runner, self._audit, self._on_answer)
                    )
            except _CallAgain:
                pass
            except ProtocolError as error:
                await self._fail(RunError(f"the server broke the protocol: {printable(str(error))}"))
            except (StreamClosed, grpc.aio.AioRpcError):
                await self._raise_if_final(await call.code(), printable(await call.details() or ""))
        return None

    async def _watch(self) -> None:
        """Ends the call when the policy changes or the certificate expires, so that the next checks both."""
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            changed = self._policy is not None and self._policy.refresh()
            if changed or (self._tls is not None and self._tls.expired):
                self._call_scope.cancel(_CallAgain())

    def _channel(self) -> grpc.aio.Channel:
        target = f"dns:///{self._server}"
        options = (*OPTIONS, ("grpc.enable_http_proxy", int(self._proxy is not None)))
        if self._tls is None:
            return grpc.aio.insecure_channel(target, options)
        own = self._tls.refresh()
        tls = grpc.ssl_channel_credentials(own.authority, own.key, own.certificate)
        return grpc.aio.secure_channel(target, tls, options)

    def _on_answer(self) -> None:
        if self._last_cause is not None:
            log.info("connected to %s", self._server)
            if self._credentials is not None and self._ever_answered:
                self._credentials.warn_of_expiry()
        self._answered, self._ever_answered, self._last_cause = True, True, None

    async def _raise_if_final(self, code: grpc.StatusCode, reason: str) -> None:
        """Raise if the call ended for a reason that trying again cannot mend."""
        if code in REFUSALS:
            reason = reason.replace(FROM_PROTOCOL_1, "upgrade fedopt on the server")
            error = InputError(f"the server refused this client: {reason}")
            if self._last_cause != str(error):
                self._audit.record("excluded", reason=reason)
            if code == grpc.StatusCode.PERMISSION_DENIED:
                raise error
            await self._fail(error)
        if code == grpc.StatusCode.ALREADY_EXISTS:
            raise RunError(f"{reason}, so this one stops. Give each client a name of its own.")
        if code == grpc.StatusCode.INVALID_ARGUMENT:
            log.warning("the server cut this client off: %s", reason)
            await asyncio.sleep(LONGEST_PAUSE)

    async def _fail(self, error: Exception) -> None:
        """A client that stays outlasts a faulty server, once one has shown that it is set up right."""
        if not (self._hello.stays and self._ever_answered):
            raise error from None
        if self._last_cause != str(error):
            log.warning("%s", error)
        self._last_cause, self._diagnosed = str(error), time.monotonic()
        await asyncio.sleep(LONGEST_PAUSE)

    async def _explain(self, waited: float) -> None:
        host, proxy, stays = self._host, self._proxy, self._hello.stays
        if stays and time.monotonic() - self._diagnosed < DIAGNOSIS_SECONDS:
            return
        self._diagnosed = time.monotonic()
        try:
            cause = await asyncio.to_thread(
                diagnose, self._server, host, self._port, self._credentials, proxy
            )
        except InputError as error:
            await self._fail(error)
            return
        message = f"cannot reach the server at {self._server} ({cause})"
        advice = f" {proxy.advice(host)}." if proxy else ""
        if waited >= self._patience and not stays:
            raise RunError(
                f"{message} after {self._patience:g} s. Check that it runs, and the address.{advice}"
            )
        if self._last_cause != cause and stays:
            log.info("no study at %s (%s). Waiting for one.%s", self._server, cause, advice)
        elif self._last_cause != cause:
            log.warning(
                "%s. Is it running?%s Trying again for %.0f s.", message, advice, self._patience - waited
            )
        self._last_cause = cause
