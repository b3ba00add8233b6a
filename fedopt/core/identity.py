"""How clients know that a message comes from another of them, and not from the server."""


class Identity:
    """Without credentials nothing is signed, so a server could pose as the other clients."""

    certificate = b""

    def sign(self, content: bytes) -> bytes:
        return b""

    def signer(self, certificate: bytes, content: bytes, signature: bytes) -> str | None:
        """The name of the client that signed, where there are names. Raises ValueError for a forgery."""
        return None
