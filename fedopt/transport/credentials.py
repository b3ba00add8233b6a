"""One party's folder of credentials, from `fedopt certs` or from an organisation's own authority."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID

from fedopt.core.errors import InputError, SettingsError

AUTHORITY, CERTIFICATE, KEY, ROSTER = "ca.pem", "cert.pem", "key.pem", "roster.txt"
NOTICE = timedelta(days=60)  # a hospital can take weeks to renew a certificate
PURPOSES = {"client": ExtendedKeyUsageOID.CLIENT_AUTH, "server": ExtendedKeyUsageOID.SERVER_AUTH}

log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class Credentials:
    folder: Path
    authority: bytes  # PEM, like the next two: every authority that this party trusts
    certificate: bytes  # its own, then the intermediates above it
    key: bytes
    name: str
    chain: tuple[x509.Certificate, ...]  # from its own certificate to the root

    @classmethod
    def chosen(cls, folder: Path | None, insecure: bool) -> Credentials | None:
        """From the options --credentials and --insecure. None means plaintext."""
        if (folder is not None) == insecure:
            raise SettingsError(
                "give either --credentials DIR (made by `fedopt certs`) or, for plaintext, --insecure"
            )
        if folder is None:
            return None
        credentials = cls.read(folder.expanduser())
        credentials.warn_of_expiry()
        return credentials

    @classmethod
    def read(cls, folder: Path) -> Credentials:
        """Checked here, because gRPC reports every fault in them as a failure to connect."""
        key = read_key(folder / KEY)
        if not (folder / CERTIFICATE).exists() and (request := next(folder.glob("*.csr"), None)):
            raise InputError(
                f"{folder} has no {CERTIFICATE} yet. Have {request.name} signed (`fedopt certs --sign`), "
                f"and put the {CERTIFICATE} and {AUTHORITY} that come back beside it."
            )
        trusted, presented = read_certificates(folder / AUTHORITY), read_certificates(folder / CERTIFICATE)
        try:
            if key.public_key() != presented[0].public_key():
                raise ValueError(f"{KEY} is not the key of the first certificate in {CERTIFICATE}")
            chain = _chain(presented, trusted)
        except ValueError as error:
            raise InputError(f"the credentials in {folder} are unusable: {error}") from None
        sent = [chain[0], *(each for each in chain[1:] if each.issuer != each.subject)]
        # gRPC's TLS would stop at an authority's expired certificate, and miss the renewed one behind it.
        trusted.sort(key=lambda each: not _current(each))
        return cls(folder, to_pem(trusted), to_pem(sent), key_to_pem(key), common_name(chain[0]), chain)

    @property
    def expires(self) -> datetime:
        """When the first certificate of the chain does."""
        return min(each.not_valid_after_utc for each in self.chain)

    def warn_of_expiry(self) -> None:
        first = min(self.chain, key=lambda each: each.not_valid_after_utc)
        if notice := expiry_notice(first):
            whose = "the certificate" if first is self.chain[0] else "an authority above the certificate"
            log.warning("%s in %s %s. Renew it before then.", whose, self.folder, notice)

    def require_purpose(self, role: Literal["client", "server"]) -> None:
        """Raise InputError if TLS would not take the certificate from a party in this `role`."""
        for extension in self.chain[0].extensions:
            if isinstance(uses := extension.value, x509.ExtendedKeyUsage) and PURPOSES[role] not in uses:
                raise InputError(
                    f"{self.folder / CERTIFICATE} is not a {role}'s certificate: its extended key usage "
                    f"lacks {role}Auth. Give each party its own folder."
                )


def expiry_notice(certificate: x509.Certificate) -> str | None:
    """When it expires, in words, if that is soon."""
    end = certificate.not_valid_after_utc
    if (left := end - datetime.now(UTC)) > NOTICE:
        return None
    return f"expires in {left.days} day(s), on {end:%F %R} UTC" if left.days >= 0 else f"expired on {end:%F}"


def read_secret(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}. The folder must be one that `fedopt certs` made, "
            "and belong to the user who runs this command."
        ) from None


def read_certificates(path: Path) -> list[x509.Certificate]:
    content = read_secret(path)
    try:
        return x509.load_pem_x509_certificates(content)
    except (ValueError, x509.InvalidVersion):
        raise InputError(f"{path} is damaged, or not PEM text with `BEGIN CERTIFICATE`") from None


def read_key(path: Path) -> PrivateKeyTypes:
    content = read_secret(path)
    try:
        return serialization.load_pem_private_key(content, None)
    except TypeError:
        raise InputError(f"{path} has a passphrase. Write it without one, as `openssl pkey` does.") from None
    except (ValueError, UnsupportedAlgorithm):
        raise InputError(f"{path} is damaged, or not PEM text with a private key") from None


def to_pem(certificates: Iterable[x509.Certificate]) -> bytes:
    return b"".join(each.public_bytes(serialization.Encoding.PEM) for each in certificates)


def key_to_pem(key: PrivateKeyTypes) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def common_name(certificate: x509.Certificate | x509.CertificateSigningRequest) -> str:
    names = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    return str(names[0].value) if len(names) == 1 else ""


def _chain(
    presented: Sequence[x509.Certificate], trusted: Sequence[x509.Certificate]
) -> tuple[x509.Certificate, ...]:
    """The path from the first certificate to a root, which need not be one that this party trusts.

    It only finds mistakes early. The other side's TLS decides whether the path is good.
    """
    chain = [presented[0]]
    # A bundle may hold an authority's old certificate beside its new one, and cross-signed ones.
    known = sorted([*trusted, *presented], key=lambda each: (not _current(each), each.issuer != each.subject))
    while chain[-1].issuer != chain[-1].subject:
        issuer = next((each for each in known if each not in chain and _signed_by(chain[-1], each)), None)
        if issuer is None:
            raise ValueError(
                f"{CERTIFICATE} was not issued by an authority in {AUTHORITY}: the certificate of "
                f"{chain[-1].issuer.rfc4514_string()!r:.200} is missing. Intermediates go at the end of "
                f"{CERTIFICATE}, and the root into {AUTHORITY}."
            )
        chain.append(issuer)
    for each in chain:
        if not _current(each):
            whose = "the certificate" if each is chain[0] else f"the authority {common_name(each)!r:.80}"
            state = "has expired" if each.not_valid_after_utc < datetime.now(UTC) else "is not valid yet"
            span = f"{each.not_valid_before_utc:%F} to {each.not_valid_after_utc:%F}"
            raise ValueError(f"{whose} {state}: it lasts from {span}. Renew it, or set this machine's date.")
    return tuple(chain)


def _current(certificate: x509.Certificate) -> bool:
    return certificate.not_valid_before_utc <= datetime.now(UTC) <= certificate.not_valid_after_utc


def _signed_by(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
        return False
    return True
