"""How ranks prove to each other that they have DSV41_CLUSTER_KEY, without ever sending it.

Two things are signed with HMAC. The addresses that ranks publish, so that nobody can lead a rank
to a relay of their own. And a fresh challenge on each link, before anything else is sent on it.
"""

from __future__ import annotations

import hashlib
import hmac
import secrets
from collections.abc import Callable

from dsv41_stream.errors import InputError

VARIABLE = "DSV41_CLUSTER_KEY"
TAG_BYTES = 32  # of a signature, and of a challenge
_PBKDF2_ROUNDS = 100_000  # signatures are public, so each guess at the key should be slow


class WrongKey(InputError):
    def __init__(self, rank: int) -> None:
        super().__init__(
            f"Whoever joined as rank {rank} has another {VARIABLE}. Give all ranks the same."
        )


class ClusterKey:
    def __init__(self, secret: bytes) -> None:
        self._key = hashlib.pbkdf2_hmac("sha256", secret, VARIABLE.encode(), _PBKDF2_ROUNDS)

    def signed(self, name: str, value: bytes) -> bytes:
        return self._tag(f"entry {name}", value) + value

    def verified(self, name: str, signed: bytes, rank: int) -> bytes:
        """The value that `rank` published under `name`. Raises WrongKey if it is forged."""
        value = signed[TAG_BYTES:]
        if not hmac.compare_digest(signed, self.signed(name, value)):
            raise WrongKey(rank)
        return value

    def prove(self, rank: int, peer: int, swap: Callable[[bytes], bytes]) -> None:
        """Each end signs both ends' challenges. `swap` sends bytes, and returns the peer's."""
        ours = secrets.token_bytes(TAG_BYTES)
        theirs = swap(ours)
        proof = swap(self._tag(f"link from {rank} to {peer}", ours + theirs))
        if not hmac.compare_digest(proof, self._tag(f"link from {peer} to {rank}", theirs + ours)):
            raise WrongKey(peer)

    def _tag(self, purpose: str, data: bytes) -> bytes:
        return hmac.digest(self._key, purpose.encode() + b"\0" + data, "sha256")
