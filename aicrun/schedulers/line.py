"""The line of those who wait for a plain host's GPUs. Each has a file, named by when it came."""

import os
import re
import time
from pathlib import Path

from aicrun import fs, trace

ABSENT_AFTER = 3
_NAME = re.compile(r"waiting-[0-9]{20}-[0-9a-f]{16}")


class Ticket:
    """A waiter that stops renewing it, as after Ctrl-Z, is passed over. If it comes back, it has its old place."""

    def __init__(self, folder: Path, token: str, who: str) -> None:
        self.path, self.who = folder / f"waiting-{time.time_ns():020}-{token}", who

    def ahead(self) -> list[str]:
        """Who is before us. Asking renews the ticket."""
        self._renew()
        found = []
        for name in sorted(os.listdir(self.path.parent)):
            if _NAME.fullmatch(name) and name < self.path.name:
                path = self.path.with_name(name)
                with trace.ignoring(OSError):
                    if abs(time.time() - path.lstat().st_mtime) < ABSENT_AFTER:
                        found.append(os.fsdecode(fs.read(path, flags=os.O_NOFOLLOW | os.O_NONBLOCK)))
                    elif path.lstat().st_uid == os.getuid():
                        path.unlink()
        return found

    def leave(self) -> None:
        with trace.ignoring(OSError):
            self.path.unlink()

    def _renew(self) -> None:
        try:
            os.utime(self.path)
        except FileNotFoundError:
            with open(self.path, "x") as file:
                os.fchmod(file.fileno(), 0o644)
                file.write(self.who)
