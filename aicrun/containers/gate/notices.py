"""What the gate tells its exec. The watchdog has no stderr of its own, since it may outlast whoever reads that."""

import json
import os
import select
from collections.abc import Iterator
from typing import NamedTuple

from aicrun import trace

CLASH, NO_CLASH = "clash", "no clash"  # about a container that could not start, or now has
SIBLINGS = "siblings"  # a container has been given the gate, and may create others at any time

_CAPACITY = 1 << 16  # of a pipe, so that a read ends with a whole line
_pipe: int | None = None


class Notice(NamedTuple):
    kind: str  # one of the above, or the level of a message
    text: str = ""
    about: str = ""


def open_to(pipe: int) -> None:
    global _pipe
    _pipe = pipe


def send(kind: str, text: str = "", about: str = "") -> None:
    """In one write, so that threads do not mix. If exec has gone or stands still, it is dropped."""
    while len(line := json.dumps(Notice(kind, text, about)).encode() + b"\n") > select.PIPE_BUF:
        text = text[: len(text) // 2]
    if _pipe is not None:
        with trace.ignoring(OSError):
            os.write(_pipe, line)


def waiting_in(pipe: int) -> Iterator[Notice]:
    with trace.ignoring(BlockingIOError):
        yield from (Notice(*json.loads(line)) for line in os.read(pipe, _CAPACITY).splitlines())
