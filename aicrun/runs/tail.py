"""Reading a file that is still being written, perhaps by another host."""

from collections.abc import Iterator
from pathlib import Path

CHUNK = 256 << 10


class Tail:
    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path, self.offset = path, offset

    def read(self, *, whole_lines: bool = False) -> Iterator[bytes]:
        """What has been added. Each call opens the file anew, which is when NFS looks for changes."""
        try:
            file = open(self.path, "rb", buffering=0)  # noqa: SIM115
        except FileNotFoundError:
            return
        with file:
            end = file.seek(0, 2)
            if end < self.offset:  # truncated, as a requeued job's own output file is
                self.offset = 0
            while self.offset < end:
                file.seek(self.offset)
                chunk = file.read(min(CHUNK, end - self.offset))
                if whole_lines and (b"\n" in chunk or len(chunk) < CHUNK):
                    chunk = chunk[: chunk.rfind(b"\n") + 1]
                if not chunk:
                    return
                self.offset += len(chunk)
                yield chunk
