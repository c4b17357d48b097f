"""How the two ends of a link prove that they know its secret, without sending it.

    caller    greeting: a mark, the version, a nonce
    listener  its own greeting, and its proof
    caller    its proof

A proof signs both greetings and the side that gives it, so it is of no use on another connection.
"""

import hmac
import secrets
import struct

from podline.workers.protocol.codec import VERSION

_MARK = b"podline\0"
_GREETING = struct.Struct("!8sI32s")
GREETING_BYTES, PROOF_BYTES = _GREETING.size, 32


class Stranger(ConnectionError):
    """The other end is not who it should be."""


class Handshake:
    def __init__(self, secret: str, is_caller: bool) -> None:
        self._secret = secret.encode()
        self._is_caller = is_caller
        self.greeting = _GREETING.pack(_MARK, VERSION, secrets.token_bytes(32))

    def proof(self, their_greeting: bytes) -> bytes:
        return self._sign(self._is_caller, self.greeting + their_greeting)

    def verify(self, their_greeting: bytes, their_proof: bytes) -> None:
        mark, version, _ = _GREETING.unpack(their_greeting)
        expected = self._sign(not self._is_caller, their_greeting + self.greeting)
        if mark != _MARK or not hmac.compare_digest(their_proof, expected):
            raise Stranger("does not know the link's secret")
        if version != VERSION:
            raise Stranger(f"speaks version {version} of the protocol, and this release version {VERSION}")

    def _sign(self, as_caller: bool, greetings: bytes) -> bytes:
        return hmac.digest(self._secret, bytes([as_caller]) + greetings, "sha256")
