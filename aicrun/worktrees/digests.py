"""The digests by which --sync tells whether two files have the same content."""

import hashlib
import struct

from aicrun import trace

_GIT_INDEX = b"DIRC\0\0\0"
_STAT_BYTES, _FIXED_BYTES, _EXTENDED, _NAME_LENGTH = 40, 62, 0x4000, 0xFFF  # of an entry in git's index


class Digest:
    """The digest of the file of this name. Of git's index it covers only what `git status` leaves alone."""

    def __init__(self, name: str) -> None:
        self._hash, self._may_be_index = hashlib.sha256(), f"/{name}".endswith("/index")
        self._index = bytearray()

    def add(self, block: bytes) -> None:
        self._hash.update(block)
        if self._may_be_index:
            self._index += block
            self._may_be_index = self._index.startswith(_GIT_INDEX)

    def text(self) -> str:
        if self._may_be_index:
            with trace.ignoring(ValueError, IndexError, struct.error):  # then every byte counts
                return hashlib.sha256(_staged(bytes(self._index))).hexdigest()[:32]
        return self._hash.hexdigest()[:32]


def _staged(index: bytes) -> bytes:
    """Return the modes, objects, flags and names in an index of SHA-1 objects, without the times and caches."""
    (version, count), at, found = struct.unpack_from("!II", index, 4), 12, []
    for _ in range(count):
        [flags] = struct.unpack_from("!H", index, at + _FIXED_BYTES - 2)
        name = at + _FIXED_BYTES + (2 if flags & _EXTENDED else 0)
        end = index.index(0, name + (version == 4))  # there a number comes first, which may be 0
        if version != 4 and min(end - name, _NAME_LENGTH) != flags & _NAME_LENGTH:
            raise ValueError("its objects have longer names")
        found += [index[at + 24 : at + 28], index[at + _STAT_BYTES : end + 1]]
        at = end + 1 if version == 4 else at + (end - at + 8) // 8 * 8
    if index.startswith(b"link", at) or not (len(index) == at + 20 or index[at : at + 4].isalpha()):
        raise ValueError("it is split, or has another layout")
    return b"".join(found)
