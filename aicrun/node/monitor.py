"""What exec keeps checking while its command runs.

It replaces a lost watchdog, mends the gate's socket, checks the shims, masks and the use of GPUs, warns of a
container client that has passed the fence by, and lets shells in.
"""

import itertools
import os
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from aicrun import installation, messages, programs, trace
from aicrun.clock import Timer
from aicrun.containers.context import Context, Unguarded
from aicrun.containers.gate import address
from aicrun.containers.shims import Shims
from aicrun.errors import AicrunError
from aicrun.gpus.model import Machine
from aicrun.node.watchdog import Gates, Watchdog
from aicrun.records import files, nfs
from aicrun.records.identity import Process, command_line_of, environment_of
from aicrun.records.record import STEPS, Record
from aicrun.records.verdict import Verdict
from aicrun.runs import processes
from aicrun.runs.watch import Ended, on_file

if TYPE_CHECKING:
    from aicrun.node.mask_checks import ForeignUse

_CLIENTS = ("docker", "podman", "nerdctl", "ctr", "nvidia-docker")
_SOON, _AT_FIRST = 0.05, 5  # meanwhile masks are looked at every turn, since a worker with a wrong one may not last
_MASK_ONLY = "said/advisory.json"  # the exec has started a container that is confined by mask only


class Monitor:
    """The periodic checks of one exec. A command that is over at once gets none of the costly ones."""

    def __init__(
        self,
        record: Record,
        context: Context,
        machine: Machine,
        gates: Gates,
        watchdog: Watchdog,
        shims: Shims | None,
        shells: "Shells | None",
    ) -> None:
        self.record, self.context, self.watchdog, self.shims = record, context, watchdog, shims
        self.machine, self.gates, self.shells = machine, gates, shells
        self._is_bypassed = self._is_unguarded = False
        self._foreign_use: ForeignUse | None = None
        allocation = context.allocation
        # Where the kernel confines the job, only a container can reach other jobs' GPUs.
        self._is_exposed = len(machine.reachable) > len(allocation.gpus) + len(allocation.rest_of_job or ())
        self._began, self._often, self._seldom = time.monotonic(), Timer(1), Timer(60)

    def poll(self) -> None:
        """Make the checks that are due. Raise `Ended` if one of shims, GPUs or masks ends the run."""
        with trace.ignoring(AicrunError, OSError):  # the next turn tries again
            self.watchdog.keep_running()
        self.gates.poll()
        age, is_often_due = time.monotonic() - self._began, self._often.is_due()
        if age > _SOON:
            self._check_gpu_use()
        if _SOON < age < _AT_FIRST or is_often_due:
            self._check_masks()
        if is_often_due:
            self._check_shims()
        with trace.ignoring(AicrunError, OSError):  # the state directory may be back by the next turn
            if is_often_due and self.shims:
                self._is_bypassed = self._is_bypassed or _warn_of_unfenced_client()
            if self._seldom.is_due():
                installation.ensure_copy(self.context.settings.path("state_dir"))

    def look_at_record(self) -> None:
        """Act on what others have written to the record."""
        if self.shells:
            self.shells.poll()
        if not self._is_exposed and self.machine.total > len(self.machine.reachable):
            self._is_exposed = nfs.exists(self.record.path / _MASK_ONLY)
        if not self._is_unguarded and (told := self.record.try_read("unguarded", Unguarded)):
            self._is_unguarded = True
            messages.warn(
                f"the guard container was lost, and no new one has started yet: {told.why}",
                "If the job is killed meanwhile, its containers stay until the next exec or `aicrun cleanup`.",
            )

    def finish(self) -> None:
        """Check what the command has done since the last poll."""
        self.gates.poll()
        self._check_shims(afresh=True)
        if self._foreign_use:
            self._check_gpu_use()
        if self.context.allocation.node_count > 1:
            self._check_masks()
        # A shim or an exec below may have just ended the run, and the command has passed over their failure.
        stop = on_file(self.record.root.cancellation)() if time.monotonic() - self._began > _SOON else None
        if stop and stop.source == "aicrun":
            raise Ended(stop)

    def _check_shims(self, *, afresh: bool = False) -> None:
        if self.shims and (loss := self.shims.loss(afresh=afresh)):
            lines = (
                f"the shims were lost while the command ran: {loss}.",
                "A container or job that it started meanwhile may be neither fenced nor followed.",
                "Run it again, and keep purges away from files that are under a day old",
            )
            raise Ended(Verdict.infrastructure("aicrun", "\n".join(lines)))

    def _check_gpu_use(self) -> None:
        if self._is_exposed:
            from aicrun.node.mask_checks import ForeignUse

            self._foreign_use = self._foreign_use or ForeignUse(self.record, self.context, self.machine)
            with trace.ignoring(AicrunError, OSError):  # the driver's list changes while it is read
                self._foreign_use.look()

    def _check_masks(self) -> None:
        if self.shims and self.context.masking.values is not None:
            from aicrun.node import mask_checks

            with trace.ignoring(AicrunError, OSError):  # a process may end while it is read
                mask_checks.check_masks(self.record, self.context, self.machine)


class Shells:
    """The way into a run that is no allocation. `env` and `cwd` are the command's, which a shell gets too."""

    def __init__(self, record: Record, env: Mapping[str, str], cwd: str) -> None:
        self.record, self.env, self.cwd = record, env, cwd
        self._settled: set[str] = set()
        self._server: Process | None = None

    def poll(self) -> None:
        """Start the step server if a shell is waiting."""
        new = set(files.names(self.record.root.path / STEPS)) - self._settled
        if not new or (self._server and self._server.alive()):
            return
        from aicrun.runs import steps

        if any(steps.waiting_for(self.record, self._settled)):
            null = subprocess.DEVNULL
            argv = programs.myself("_steps")
            server = programs.start(argv, env=self.env, cwd=self.cwd, stdin=null, stdout=null, stderr=null)
            self._server = Process.of(server.pid)


def _warn_of_unfenced_client() -> bool:
    """Warn of a client that has passed both the shims and the gate by, and return whether there is one.

    A client that runs for less than a second can go unseen.
    """
    unseen = (pid for pid in processes.descendants(is_leaf=_is_sudo_to_gate) if not _goes_to_gate(pid))
    return any(_warn_of(command_line_of(pid)) for pid in unseen)


def _is_sudo_to_gate(pid: int) -> bool:
    """Return whether a command line sets the gate's address. What root runs does not show us its variables."""
    return any(address.is_gate(word.removeprefix(f"{address.DOCKER}=")) for word in command_line_of(pid))


def _goes_to_gate(pid: int) -> bool:
    argv = command_line_of(pid)
    variable = {"docker": address.DOCKER, "podman": address.PODMAN}.get(os.path.basename(argv[0]) if argv else "")
    leading = itertools.takewhile(lambda word: word != "run", argv)
    is_sent_elsewhere = any(word.startswith(("-H", "--host", "-c", "--context", "--url")) for word in leading)
    return bool(variable and address.is_gate(environment_of(pid).get(variable, "")) and not is_sent_elsewhere)


def _warn_of(argv: Sequence[str]) -> bool:
    if not argv or os.path.basename(argv[0]) not in _CLIENTS:
        return False
    from aicrun.containers import helpers

    verb = next((word for word in argv[1:] if word in ("run", "create", "exec", "compose", "build", "buildx")), "")
    if verb != "run" or any(word.startswith("--label=aicrun.") or word == helpers.IMAGE for word in argv):
        return False
    messages.warn(
        f"`{argv[0]} run` has not come through aicrun's fence.",
        "Its container can reach other jobs' GPUs, and is not removed with the run.",
        "Call docker or podman by name, or put `aicrun exec --` in front of that line.",
    )
    return True
