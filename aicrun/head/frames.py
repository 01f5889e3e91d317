"""What a client asks of a run, and what it gets back."""

from typing import NamedTuple

from aicrun.records.verdict import Verdict
from aicrun.runs.plan import Plan

STREAMS = ("events", "log", "err")
Frame = tuple[str, bytes]  # a stream's bytes, or: run, idle, file, data, end


class Subscription(NamedTuple):
    key: str
    plan: Plan | None = None  # sent again on a reconnect: starting is idempotent
    offsets: dict[str, int] | None = None
    follow: bool = True
    wants_files: bool = False
    cancel: Verdict | None = None
