"""Why a call did not get through. gRPC reports every cause alike, so this tries a TLS handshake itself."""

from __future__ import annotations

import ipaddress
import os
import socket
import ssl
from base64 import b64encode
from contextlib import closing, suppress
from http.client import HTTPException, HTTPResponse
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

from fedopt.core.errors import InputError
from fedopt.transport.credentials import AUTHORITY, CERTIFICATE, KEY, Credentials

SECONDS = 5
FORBIDDEN = (401, 403, 405, 407)  # from a proxy; its other statuses may only mean that the server is away
EXPIRED = 10
WRONG_HOST = (62, 64)  # OpenSSL's codes for a name, and an address, that the certificate lacks


class Proxy(NamedTuple):
    variable: str
    url: SplitResult

    @classmethod
    def towards(cls, host: str) -> Proxy | None:
        """The proxy that gRPC takes from the environment for calls to `host`, if any."""
        exempt = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", ""))  # noqa: SIM112
        for network in exempt.split(","):
            with suppress(ValueError):
                if ipaddress.ip_address(host) in ipaddress.ip_network(network.strip(), strict=False):
                    return None
        variable = next(
            (name for name in ("grpc_proxy", "https_proxy", "http_proxy") if name in os.environ), ""
        )
        with suppress(ValueError):  # gRPC ignores what is no such URL
            url = urlsplit(os.environ.get(variable, ""))
            if (
                url.scheme == "http"
                and url.hostname
                and url.port != 0
                and not proxy_bypass_environment(host, {"no": exempt})
            ):
                return cls(variable, url)
        return None

    def advice(self, host: str) -> str:
        return (
            f"The call goes through the proxy {self.url.netloc.rpartition('@')[2]} ({self.variable}); "
            f"to connect directly, add {host} to no_proxy"
        )

    def tunnel(self, connection: socket.socket, address: str) -> int:
        """Ask for a tunnel to `address`, and return the HTTP status."""
        request = f"CONNECT {address} HTTP/1.1\r\nHost: {address}\r\n"
        if user := self.url.netloc.rpartition("@")[0]:
            request += f"Proxy-Authorization: Basic {b64encode(unquote(user).encode()).decode()}\r\n"
        connection.sendall(f"{request}\r\n".encode())
        with closing(HTTPResponse(connection, method="CONNECT")) as response:
            response.begin()
            return response.status


def diagnose(address: str, host: str, port: int, credentials: Credentials | None, proxy: Proxy | None) -> str:
    """The cause, if it may be temporary. A permanent one raises InputError."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    if credentials is not None:
        context.load_verify_locations(cadata=credentials.authority.decode())
        context.load_cert_chain(credentials.folder / CERTIFICATE, credentials.folder / KEY)
    first_hop = (proxy.url.hostname, proxy.url.port or 443) if proxy else (host, port)
    try:
        with socket.create_connection(first_hop, SECONDS) as connection:
            if proxy and (status := proxy.tunnel(connection, address)) // 100 != 2:
                cause = f"the proxy answers with status {status}"
                if status in FORBIDDEN:
                    raise InputError(f"cannot reach the server at {address} ({cause}). {proxy.advice(host)}.")
                return cause
            context.wrap_socket(connection, server_hostname=host).close()
    except HTTPException:
        return "the proxy gives no HTTP answer"
    except ssl.SSLCertVerificationError as error:
        if credentials is None:
            cause = (
                "uses TLS, and this client was started with --insecure. Give it --credentials DIR instead."
            )
        elif error.verify_code == EXPIRED:
            cause = "has a certificate that has expired. Its operator must renew it."
        elif error.verify_code in WRONG_HOST:
            cause = (
                f"has a certificate that does not name the host '{host}'. "
                "Connect by a name that it has, or add this one with `fedopt certs --hosts`."
            )
        else:
            cause = (
                f"has a certificate that {credentials.folder / AUTHORITY} does not vouch for "
                f"({error.verify_message}). That file must hold the root of the server's authority."
            )
        raise InputError(f"the server at {address} {cause}") from None
    except OSError as error:
        if credentials is not None and getattr(error, "reason", "") in (
            "WRONG_VERSION_NUMBER",
            "RECORD_LAYER_FAILURE",
        ):
            raise InputError(
                f"the server at {address} does not use TLS. Start it with --credentials, "
                "or this client with --insecure."
            ) from None
        if not isinstance(error, ssl.SSLError):
            return error.strerror or "no answer"
    return "the connection was closed"
