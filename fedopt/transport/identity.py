"""Signatures by the keys of clients' certificates."""

from __future__ import annotations

import functools
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.x509 import verification

from fedopt.core.identity import Identity
from fedopt.transport.credentials import Credentials, common_name

PREFIX = b"fedopt client signature\0"  # so that nothing signed here means anything in TLS


class CertificateIdentity(Identity):
    """Another client is whoever has a client's certificate from an authority that this one trusts."""

    def __init__(self, credentials: Credentials) -> None:
        self.certificate = credentials.certificate
        self._key: Any = serialization.load_pem_private_key(credentials.key, None)
        self._trusted = verification.Store(x509.load_pem_x509_certificates(credentials.authority))
        self._verified = functools.lru_cache(maxsize=4096)(self._verify)

    def sign(self, content: bytes) -> bytes:
        return bytes(self._key.sign(PREFIX + content, *_scheme(self._key.public_key())))

    def signer(self, certificate: bytes, content: bytes, signature: bytes) -> str:
        own = self._verified(certificate)
        key: Any = own.public_key()
        try:
            key.verify(signature, PREFIX + content, *_scheme(key))
        except InvalidSignature:
            raise ValueError(f"a signature is not that of {common_name(own)!r:.80}") from None
        return common_name(own)

    def _verify(self, certificate: bytes) -> x509.Certificate:
        # The library's own policy is that of the public web, which an organisation's authority need not keep.
        any_extensions = verification.ExtensionPolicy.permit_all()
        policy = verification.PolicyBuilder().store(self._trusted)
        policy = policy.extension_policies(
            ca_policy=any_extensions.require_present(
                x509.BasicConstraints, verification.Criticality.AGNOSTIC, None
            ),
            ee_policy=any_extensions.may_be_present(
                x509.ExtendedKeyUsage, verification.Criticality.AGNOSTIC, _of_a_client
            ),
        )
        try:
            own, *intermediates = x509.load_pem_x509_certificates(certificate)
            policy.build_client_verifier().verify(own, intermediates)
        except (ValueError, x509.InvalidVersion, UnsupportedAlgorithm, verification.VerificationError):
            raise ValueError(
                "another client's certificate is not from an authority that this one trusts"
            ) from None
        return own


def _of_a_client(policy: object, certificate: object, uses: x509.ExtendedKeyUsage | None) -> None:
    if uses is not None and x509.ExtendedKeyUsageOID.CLIENT_AUTH not in uses:
        raise ValueError("it is a server's")


def _scheme(key: object) -> tuple[Any, ...]:
    if isinstance(key, rsa.RSAPublicKey):
        return padding.PSS(padding.MGF1(hashes.SHA256()), padding.PSS.DIGEST_LENGTH), hashes.SHA256()
    return (ec.ECDSA(hashes.SHA256()),) if isinstance(key, ec.EllipticCurvePublicKey) else ()
