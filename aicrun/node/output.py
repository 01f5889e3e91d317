"""The files behind exec's stdout and stderr."""

import os
import stat
from typing import NamedTuple

from aicrun import trace
from aicrun.node.relay import Relay


class LogFile(NamedTuple):
    descriptor: int
    start: int  # its size before the command ran

    @property
    def alias(self) -> str:
        return f"/proc/self/fd/{self.descriptor}"

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size


class Output:
    """Those of the two streams that are regular files. A follower reads them, and so does the diagnosis."""

    def __init__(self) -> None:
        self.files: list[LogFile] = []
        self._relays: dict[int, Relay] = {}
        for descriptor in (1, 2):
            with trace.ignoring(OSError):
                status = os.fstat(descriptor)
                if stat.S_ISREG(status.st_mode) and not (self.files and os.path.sameopenfile(1, 2)):
                    self.files.append(LogFile(descriptor, status.st_size))
        self._published = [file.start for file in self.files]
        self._refused = ""  # why a file server has not taken what was written

    def places(self) -> dict[str, object]:
        """Where the files are, and where the command's part of them starts."""
        found: dict[str, object] = {}
        for file in self.files:
            name = "output" if file.descriptor == 1 else "errors"
            found |= {name: os.readlink(file.alias), f"{name}_start": file.start}
        return found

    def divert(self, *, every_stream: bool = False) -> list[int | None]:
        """Pipes for the command to write to. Given the file itself, `echo >/dev/stderr` would truncate the log."""
        descriptors = [file.descriptor for file in self.files]
        if every_stream:
            descriptors = [1] if os.path.sameopenfile(1, 2) else [1, 2]
        self._relays = {descriptor: Relay(descriptor) for descriptor in descriptors}
        pipes = {descriptor: relay.inlet for descriptor, relay in self._relays.items()}
        return [pipes.get(1), pipes.get(2, pipes.get(1) if os.path.sameopenfile(1, 2) else None)]

    def amount(self) -> int | None:
        """Of what has been diverted. None while the reader keeps it waiting."""
        relays = self._relays.values()
        return None if any(relay.is_held_up for relay in relays) else sum(relay.taken for relay in relays)

    def start_relays(self) -> None:
        for relay in self._relays.values():
            relay.start()

    def watch_readers(self) -> None:
        """For a fork that does not relay yet. Its copy of a pipe would keep that from breaking."""
        for descriptor in self._relays.keys() - {file.descriptor for file in self.files}:
            self._relays[descriptor].watch_reader()

    def publish(self) -> bool:
        """For a reader on another host. Returns whether there is anything new."""
        before = self._published
        with trace.ignoring(OSError):
            self._published = [file.size for file in self.files]
        for file in self.files:
            try:
                os.close(os.dup(file.descriptor))  # NFS sends what was written at any close, and tells of errors then
            except OSError as error:
                self._refused = f"{os.readlink(file.alias)}: {error.strerror}"
        return self._published != before

    def take_loss(self) -> str:
        """Return what has been lost of the output since the last call, and why. Empty if nothing has."""
        refused, self._refused = self._refused, ""
        losses = [relay.take_loss() for relay in self._relays.values()]
        return next(filter(None, losses), refused and f"some of the command's output is lost: {refused}")

    def flush(self) -> None:
        for relay in self._relays.values():
            relay.flush()
