"""A stand-in for --privileged: every capability, no profile, and every device but other jobs' GPUs.

Only trying tells whether the gate can make such a container equal to a privileged one, so that is here too.
"""

import os
import re
import stat
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from aicrun import trace
from aicrun.containers import helpers, labels
from aicrun.containers.context import Gate
from aicrun.containers.engine import EngineKind
from aicrun.errors import AicrunError
from aicrun.probe import Probe
from aicrun.records.record import Record

SECURITY_OPTIONS = ("seccomp=unconfined", "apparmor=unconfined", "label=disable")
_DRM, _NVIDIA, _NVIDIA_FIRST_CONTROL = 226, 195, 254
# A container has its own of these, also with --privileged.
_OWN = ("pts", "shm", "fd", "mqueue", "console", "ptmx", "null", "zero", "full", "random", "urandom", "tty")
# The trial: the container's own cgroup is the root of what it sees, and it may write there and in /sys.
_TEST = """
read place </proc/self/cgroup && [ "$place" = 0::/ ] &&
read first </sys/fs/cgroup/cgroup.procs && [ "$first" = 1 ] &&
[ -w /sys/fs/cgroup/cgroup.procs ] && [ -w /sys/kernel ]
"""


class Confinement(NamedTuple):
    """The devices that a confined container gets.

    They go in one by one, since a bind of /dev would also bring the host's /dev/shm and terminals.
    """

    devices: tuple[str, ...]
    rules: tuple[str, ...]  # for nodes that the container makes itself, such as a loop device's partitions

    @staticmethod
    def here(gpu_nodes: Collection[str]) -> "Confinement":
        """Return this host's devices, with no GPU's but `gpu_nodes`."""
        known = Probe().read_or("/proc/devices").partition("Block devices")[0]
        majors = {int(major) for major in re.findall(r"(?m)^ *([0-9]+) ", known)} - {_DRM, _NVIDIA}
        rules = ("b *:* rwm", *(f"c {major}:* rwm" for major in sorted(majors)))
        return Confinement(tuple(sorted(_nodes_in("/dev", gpu_nodes))), rules)

    def options(self, kind: EngineKind) -> list[str]:
        """Return the options of `run` that stand for --privileged."""
        unmasking = "unmask=ALL" if kind == "podman" else "systempaths=unconfined"
        return [
            "--cap-add=ALL",
            *(f"--security-opt={option}" for option in (*SECURITY_OPTIONS, unmasking)),
            *(f"--device={path}" for path in self.devices if ":" not in path),  # A colon would end the path.
            *(f"--device-cgroup-rule={rule}" for rule in self.rules),
        ]


def _nodes_in(folder: str, gpu_nodes: Collection[str]) -> Iterator[str]:
    with trace.ignoring(OSError), os.scandir(folder) as entries:  # Some folders in /dev are only root's.
        for entry in entries:
            if entry.is_symlink() or (folder == "/dev" and entry.name in _OWN):
                continue
            if entry.is_dir():
                yield from _nodes_in(entry.path, gpu_nodes)
            elif entry.path in gpu_nodes or _is_other_device(entry.stat()):
                yield entry.path


def _is_other_device(status: os.stat_result) -> bool:
    major, minor = os.major(status.st_rdev), os.minor(status.st_rdev)
    is_gpu = major == _DRM or (major == _NVIDIA and minor < _NVIDIA_FIRST_CONTROL)
    return stat.S_ISBLK(status.st_mode) or (stat.S_ISCHR(status.st_mode) and not is_gpu)


class _Outcome(NamedTuple):
    passed: bool


def trial_may_pass(gate: Gate) -> bool:
    """Return whether this engine and kernel are worth a trial."""
    return gate.engine.kind == "docker" and os.path.exists("/sys/fs/cgroup/cgroup.controllers")


def trial_has_passed(gate: Gate, record: Record, marks: Mapping[str, str]) -> bool:
    """Return whether a confined container finds its cgroup and /sys writable. That is tried once in an exec."""
    outcome = record.try_read("confines", _Outcome)
    if outcome is None:
        outcome = _Outcome(_passes(gate, marks))
        with trace.ignoring(OSError):  # The next process then tries again.
            record.write("confines", outcome)
    return outcome.passed


def _passes(gate: Gate, marks: Mapping[str, str]) -> bool:
    through_gate = gate.engine._replace(env={gate.variable: gate.address})
    marks = {**marks, labels.FENCED: "yes", labels.CONFINED: "yes"}
    with trace.ignoring(AicrunError):  # An engine that cannot run the trial has failed it.
        helpers.make_image(gate.engine)
        container = [*labels.as_options(marks), *helpers.run_options(gate.engine)]
        return through_gate.call("run", *container, "/bin/sh", "-c", _TEST).code == 0
    return False
