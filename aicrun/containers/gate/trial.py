"""Whether the gate can make a confined container equal to a privileged one on this engine. Only trying tells."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from aicrun import trace
from aicrun.containers import labels
from aicrun.containers.context import Gate
from aicrun.containers.guards import image
from aicrun.errors import AicrunError
from aicrun.records.record import Record

# Its own cgroup is the root of what it sees, and it may write there and in /sys.
_TEST = """
read place </proc/self/cgroup && [ "$place" = 0::/ ] &&
read first </sys/fs/cgroup/cgroup.procs && [ "$first" = 1 ] &&
[ -w /sys/fs/cgroup/cgroup.procs ] && [ -w /sys/kernel ]
"""


class _Outcome(NamedTuple):
    passed: bool


def may_pass(gate: Gate) -> bool:
    return gate.engine.kind == "docker" and os.path.exists("/sys/fs/cgroup/cgroup.controllers")


def has_passed(gate: Gate, record: Record, marks: Mapping[str, str]) -> bool:
    """It is made once for an exec."""
    outcome = record.try_read("confines", _Outcome)
    if outcome is None:
        outcome = _Outcome(_passes(gate, marks))
        with trace.ignoring(OSError):
            record.write("confines", outcome)
    return outcome.passed


def _passes(gate: Gate, marks: Mapping[str, str]) -> bool:
    through_gate = gate.engine._replace(env={gate.variable: gate.address})
    marks = {**marks, labels.FENCED: "yes", labels.CONFINED: "yes"}
    with trace.ignoring(AicrunError):
        image.make(gate.engine)
        container = [*labels.as_options(marks), *image.options(gate.engine)]
        return through_gate.call("run", *container, "/bin/sh", "-c", _TEST).code == 0
    return False
