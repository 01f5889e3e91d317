"""Passing values through the state directory without leaving them there, or in its snapshots and backups.

A box opens only with a secret that stays in its reader's memory. This is Diffie-Hellman with a SHAKE-256 key stream,
since a cluster's Python has no cipher. It keeps values from being read, and does not prove who has written them.
"""

import binascii
import hashlib
import os
from typing import NamedTuple

# Group 14 of RFC 3526.
_PRIME = int(
    "FFFFFFFFFFFFFFFFC90FDAA22168C234C4C6628B80DC1CD129024E088A67CC74020BBEA63B139B22514A08798E3404DDEF9519B3"
    "CD3A431B302B0A6DF25F14374FE1356D6D51C245E485B576625E7EC6F44C42E9A637ED6B0BFF5CB6F406B7EDEE386BFB5A899FA5"
    "AE9F24117C4B1FE649286651ECE45B3DC2007CB8A163BF0598DA48361C55D39A69163FA8FD24CF5F83655D23DCA3AD961C62F356"
    "208552BB9ED529077096966D670C354E4ABC9804F1746C08CA18217C32905E462E36CE3BE39E772C180E86039B2783A2EC07A28F"
    "B5C55DF06F4C52C9DE2BCBF6955817183995497CEA956AE515D2261898FA051015728E5A8AACAA68FFFFFFFFFFFFFFFF",
    16,
)
_GENERATOR = 2


class Sealed(NamedTuple):
    sender: str  # the public half of a key that is used for this box alone
    content: str


class Key:
    """Whoever has `public` can seal a box that only this object opens."""

    def __init__(self) -> None:
        self._secret = int.from_bytes(os.urandom(32), "big")
        self.public = f"{pow(_GENERATOR, self._secret, _PRIME):x}"

    def open(self, box: Sealed) -> bytes:
        return self.mix(box.sender, binascii.a2b_base64(box.content))

    def mix(self, other: str, data: bytes) -> bytes:
        """With the key stream that this key shares with the other. Doing it twice undoes it."""
        shared = pow(int(other, 16), self._secret, _PRIME)
        stream = hashlib.shake_256(b"%x" % shared).digest(len(data))
        return (int.from_bytes(data, "big") ^ int.from_bytes(stream, "big")).to_bytes(len(data), "big")


def seal(data: bytes, reader: str, key: Key | None = None) -> Sealed:
    """A `key` that was made beforehand saves time. It must seal nothing else for this reader."""
    key = key or Key()
    return Sealed(key.public, binascii.b2a_base64(key.mix(reader, data), newline=False).decode())
