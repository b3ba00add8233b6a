"""One party's folder of credentials, as `fedopt certs` writes it."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from fedopt.core.errors import InputError, SettingsError

AUTHORITY, CERTIFICATE, KEY, ROSTER = "ca.pem", "cert.pem", "key.pem", "roster.txt"


@dataclass(frozen=True, repr=False)
class Credentials:
    folder: Path
    authority: bytes  # PEM, like the next two
    certificate: bytes
    key: bytes
    name: str

    @classmethod
    def chosen(cls, folder: Path | None, insecure: bool) -> Credentials | None:
        """From the options --credentials and --insecure. None means plaintext."""
        if (folder is not None) == insecure:
            raise SettingsError(
                "give either --credentials DIR (made by `fedopt certs`) or, for plaintext, --insecure"
            )
        return None if folder is None else cls.read(folder.expanduser())

    @classmethod
    def read(cls, folder: Path) -> Credentials:
        """Checked here, because gRPC reports every fault in them as a failure to connect."""
        authority, certificate, key = (read_secret(folder / name) for name in (AUTHORITY, CERTIFICATE, KEY))
        try:
            signer, own = map(x509.load_pem_x509_certificate, (authority, certificate))
            if load_pem_private_key(key, None).public_key() != own.public_key():
                raise ValueError(f"{KEY} is not the key of {CERTIFICATE}")
            if own.issuer != signer.subject:
                raise InvalidSignature
            own.verify_directly_issued_by(signer)
            if not own.not_valid_before_utc <= datetime.now(UTC) <= own.not_valid_after_utc:
                span = f"{own.not_valid_before_utc:%F} to {own.not_valid_after_utc:%F}"
                raise ValueError(f"the certificate is valid from {span}, and this machine's date is not")
        except (ValueError, TypeError, InvalidSignature) as error:
            cause = str(error) or f"{CERTIFICATE} was not issued by the authority in {AUTHORITY}"
            raise InputError(
                f"the credentials in {folder} are unusable: {cause}. Get a new folder from `fedopt certs`."
            ) from None
        return cls(folder, authority, certificate, key, common_name(own))


def read_secret(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}. The folder must be one that `fedopt certs` made, "
            "and belong to the user who runs this command."
        ) from None


def common_name(certificate: x509.Certificate) -> str:
    names = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    return str(names[0].value) if len(names) == 1 else ""
