"""What doctor finds."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from aicrun.admin.snapshot import Snapshot
from aicrun.errors import AicrunError, describe


class Check(NamedTuple):
    name: str
    result: Literal["ok", "warning", "failed"]
    detail: str
    fix: str = ""


class Examination(NamedTuple):
    checks: tuple[Check, ...]
    snapshot: Snapshot | None = None


def attempt(name: str, look: Callable[[], str], fix: str) -> Check:
    try:
        return Check(name, "ok", look())
    except (AicrunError, OSError) as error:
        return Check(name, "failed", describe(error), fix)
