"""The digests by which --sync tells whether two files have the same content."""

import hashlib

from aicrun import trace
from aicrun.worktrees import git_index


class Digest:
    """The digest of the file of this name. Of git's index it covers only what `git status` leaves alone."""

    def __init__(self, name: str) -> None:
        self._hash, self._may_be_index = hashlib.sha256(), f"/{name}".endswith("/index")
        self._index = bytearray()

    def add(self, block: bytes) -> None:
        self._hash.update(block)
        if self._may_be_index:
            self._index += block
            self._may_be_index = self._index.startswith(git_index.MAGIC)

    def text(self) -> str:
        if self._may_be_index:
            with trace.ignoring(*git_index.MALFORMED):  # then every byte counts
                return hashlib.sha256(git_index.staged(bytes(self._index))).hexdigest()[:32]
        return self._hash.hexdigest()[:32]
