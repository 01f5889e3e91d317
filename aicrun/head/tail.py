"""Reading a file that is still being written, perhaps by another host."""

import time
from collections.abc import Iterator
from pathlib import Path

from aicrun import waiting
from aicrun.records import nfs

CHUNK = 256 << 10
# An NFS server may store a later block first. Until the earlier one arrives, that reads as zeros.
_HOLE, _HOLE_TIMEOUT = bytes(4096), 2


class Tail:
    """A position in a file. A file that does not exist yet reads as empty."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path, self.offset = path, offset
        self._doubted_until, self._doubted_since = 0, 0.0

    @property
    def holds_back(self) -> bool:
        """Whether a later read may give more, though nobody writes and so nobody announces it."""
        return self.offset < self._doubted_until

    def read(self, *, whole_lines: bool = False, ends_at_lines: bool = False, finished: bool = True) -> Iterator[bytes]:
        """Yield what has been added. Each call opens the file anew, which is when NFS looks for changes."""
        try:
            file = nfs.attempt(self.path, lambda: open(self.path, "rb", buffering=0))  # noqa: SIM115
        except FileNotFoundError:
            return
        with file:
            end = file.seek(0, 2)
            if end < self.offset:  # truncated, as a requeued job's own output file is
                self.offset = self._doubted_until = 0
            while self.offset < end:
                file.seek(self.offset)
                chunk = file.read(min(CHUNK, end - self.offset))
                is_cut = whole_lines or (ends_at_lines and self.offset + len(chunk) < end)
                if is_cut and (b"\n" in chunk or len(chunk) < CHUNK):
                    chunk = chunk[: chunk.rfind(b"\n") + 1]
                if not finished:
                    chunk = self._before_hole(chunk, end)
                if not chunk:
                    return
                self.offset += len(chunk)
                waiting.note_progress()
                yield chunk

    def _before_hole(self, chunk: bytes, end: int) -> bytes:
        """Return the chunk up to a hole of zeros. Those that are still there after a while are the writer's own."""
        start = chunk.find(_HOLE)
        if start < 0 and self.offset + len(chunk) < end and chunk.endswith(b"\0") and chunk.strip(b"\0"):
            return chunk.rstrip(b"\0")  # a hole may begin here, and the next chunk will show that
        if start < 0:
            return chunk
        if self.offset + start >= self._doubted_until:
            self._doubted_until, self._doubted_since = end, time.monotonic()
        if time.monotonic() - self._doubted_since < _HOLE_TIMEOUT:
            return chunk[:start]
        return chunk[: self._doubted_until - self.offset]
