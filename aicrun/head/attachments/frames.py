"""What a client asks of a run, and what it gets back."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from aicrun.errors import Unreachable, describe
from aicrun.records import files
from aicrun.records.verdict import Verdict
from aicrun.runs.plan import Plan
from aicrun.runs.steps import Order

STREAMS = ("events", "log", "err")
# From the client: the tree of --send; input after its position, where no bytes are the end; a receipt for `written`.
FED = ("part", "keys", "size", "received")
# A stream's bytes, or: run, idle, want, started, file, data, whole, missing, note, written, folders, end.
Frame = tuple[str, bytes]


class Subscription(NamedTuple):
    key: str
    plan: Plan | None = None  # sent again on a reconnect: starting is idempotent
    offsets: dict[str, int] | None = None
    follow: bool = True
    wants_files: bool = False
    cancel: Verdict | None = None
    step: Order | None = None  # to be run in it. Then the streams, the files and the verdict are the step's
    renews: bool = False  # it holds the lease of a run that it has not started
    wants_folders: bool = False  # the names of the worktree's


def reporting_trouble(frames: Iterator[Frame]) -> Iterator[Frame]:
    try:
        yield from frames
    except OSError as error:
        raise Unreachable(f"the state directory failed: {describe(error)}.") from None


def of_json(kind: str, value: Any) -> Frame:
    return kind, json.dumps(files.encode(value)).encode()
