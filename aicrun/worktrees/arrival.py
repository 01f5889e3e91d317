"""The parcel of --send on its way into the run's record. The client's side writes it, and the session waits."""

import os
import time
from pathlib import Path

from aicrun import text
from aicrun.errors import Unreachable
from aicrun.records import files, nfs
from aicrun.records.record import Record
from aicrun.schedulers.base import Pause

FOLDER = "sent"


def parcel_of(record: Record) -> Path:
    return record.path / FOLDER / "tree.tar.gz"


class Arrival:
    """One try. That of a connection which was lost may still be writing, so each has a draft of its own."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self._draft = record.path / FOLDER / f"{files.new_token()}.part"

    def add(self, part: bytes) -> None:
        """An empty part is the end."""
        if self.record.sentinel():
            return
        self._draft.parent.mkdir(exist_ok=True)
        with open(self._draft, "ab") as draft:
            draft.write(part)
        if not part:
            os.replace(self._draft, parcel_of(self.record))


def await_parcel(record: Record, pause: Pause, timeout: float) -> Path:
    parcel, seen, since = parcel_of(record), 0, time.monotonic()
    while not nfs.exists(parcel):
        drafts = (nfs.status(parcel.parent / name) for name in files.names(parcel.parent))
        if (size := sum(draft.st_size for draft in drafts if draft)) != seen:
            seen, since = size, time.monotonic()
        elif time.monotonic() - since > timeout:
            raise Unreachable(f"nothing of the tree of --send has come for {text.duration(timeout)}.")
        pause(0.05)
    return parcel
