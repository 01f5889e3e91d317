"""What a step is to do, and what it has come to."""

from typing import NamedTuple

from aicrun.ci.context import StepContext
from aicrun.records.verdict import Verdict


class Screen(NamedTuple):
    kind: str  # TERM
    rows: int
    columns: int


class Order(NamedTuple):
    """It may hold secrets, so it is on file only until the node has read it."""

    token: str
    command: tuple[str, ...] = ()  # with a script, only its name
    script: str | None = None
    env: dict[str, str] | None = None
    ci: StepContext | None = None
    collect: tuple[str, ...] = ()
    lease: float = 0
    timeout: float = 0
    stall: float = 0  # else the allocation's
    grace: float | None = None  # else the run's
    merged: bool = False  # the client's stdout and stderr are one, so their order counts
    reads: bool = False  # the client passes its stdin on
    is_shell: bool = False  # it may enter any live run, and its output is not kept
    screen: Screen | None = None
    container: str = ""


class StepResult(NamedTuple):
    verdict: Verdict
