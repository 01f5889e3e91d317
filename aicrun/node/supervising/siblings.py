"""The other tasks of a step on this node. Slurm ends what a task leaves running only once all of them are done."""

import os
from collections.abc import Callable

from aicrun import trace
from aicrun.probe import Probe
from aicrun.records.identity import all_pids, stat_of
from aicrun.schedulers.base import Pause
from aicrun.schedulers.slurm import place

_DONE = "aicrun-done"  # as the name of a process, so that two which are done do not wait for each other


def await_others(has_leftovers: Callable[[], object], pause: Pause) -> None:
    """The first rank may have started a server for the rest."""
    if not has_leftovers() or not (stepd := place.stepd()) or stepd[0].pid != os.getppid():
        return
    with trace.ignoring(OSError):
        with open("/proc/self/comm", "w") as name:
            name.write(_DONE)
        while has_leftovers() and any(map(_is_at_work, all_pids())):
            pause(0.1)


def _is_at_work(pid: int) -> bool:
    stat = stat_of(pid)
    if stat is None or stat.ppid != os.getppid() or stat.state in "ZX":
        return False
    return Probe().read_or(f"/proc/{pid}/comm").strip() != _DONE
