"""Why a call did not get through. gRPC reports every cause alike, so this tries a TLS handshake itself."""

import socket
import ssl

from fedopt.errors import InputError
from fedopt.wire.credentials import AUTHORITY, CERTIFICATE, KEY, Credentials

SECONDS = 5
WRONG_HOST = (62, 64)  # OpenSSL's codes for a name, and an address, that the certificate lacks


def diagnose(address: str, host: str, port: int, credentials: Credentials | None) -> str:
    """A cause that may pass. Raises InputError for one that will not."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    if credentials is not None:
        context.load_verify_locations(credentials.folder / AUTHORITY)
        context.load_cert_chain(credentials.folder / CERTIFICATE, credentials.folder / KEY)
    try:
        with socket.create_connection((host, port), SECONDS) as connection:
            context.wrap_socket(connection, server_hostname=host).close()
    except ssl.SSLCertVerificationError as error:
        if credentials is None:
            cause = (
                "uses TLS, and this client was started with --insecure. Give it --credentials DIR instead."
            )
        elif error.verify_code in WRONG_HOST:
            cause = (
                f"has a certificate that does not name the host '{host}'. "
                "Connect by a name that it has, or add this one with `fedopt certs --hosts`."
            )
        else:
            cause = (
                f"has a certificate that {credentials.folder / AUTHORITY} does not vouch for "
                f"({error.verify_message}). Both need credentials from the same `fedopt certs` folder."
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
