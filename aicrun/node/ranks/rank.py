"""One node's part in --per-node: it starts when all are ready, and ends when any has failed."""

import os
import socket

from aicrun import messages, trace
from aicrun.containers.context import Context
from aicrun.health import check
from aicrun.node import ports
from aicrun.node.execution import Execution
from aicrun.node.ranks import launcher
from aicrun.node.supervising import stalls
from aicrun.records import fresh
from aicrun.records.verdict import Verdict
from aicrun.runs import judge, watch
from aicrun.runs.environment import Changes
from aicrun.runs.ranks import echoes, meeting
from aicrun.runs.ranks.meeting import Arrived, Meeting
from aicrun.schedulers import hostlist
from aicrun.waiting import Wait

_ECHO_WAITS = 2  # for the rank that it has lost to speak first
_END_OF_LOG = 64 << 10
_OF_SPUR = ("RANK", "WORLD_SIZE", "LOCAL_RANK")  # they count nodes, where programs expect processes


def number(scheduler: str) -> str:
    if scheduler == "spur":
        return os.environ["SPUR_NODE_RANK"]
    return "0" if scheduler == "local" else str(launcher.nodes().index(os.environ["SLURMD_NODENAME"]))


def node_count(scheduler: str) -> int:
    if scheduler == "spur":
        return len(hostlist.expand(os.environ["SPUR_JOB_NODELIST"]))
    return 1 if scheduler == "local" else len(launcher.nodes())


class Rank:
    """It hooks itself into the exec, but for `after_command`."""

    def __init__(self, execution: Execution, count: int) -> None:
        self.execution, self.record, self.count = execution, execution.record, count
        self.meeting, self.number = Meeting.of(self.record), self.record.header.rank
        self._is_ended_by_other = False
        self._is_to_blame = True
        execution.watch.add(watch.on_file(self._others_downfall))
        execution.before_command, execution.is_to_blame = self._await_all, lambda: self._is_to_blame
        execution.silence_elsewhere = self._silence_elsewhere

    def after_command(self, verdict: Verdict) -> Verdict:
        if not verdict.code:
            self._await_the_rest()
            return verdict
        execution = self.execution
        verdict = execution.custody.placed(verdict)
        if self._is_ended_by_other:
            # A rank whose GPU has broken may only hang, until another's wait for it runs out.
            broke = check.after(execution.inquest.readings, execution.inquest.vendor)
            self._is_to_blame = bool(broke)
            return judge.with_broken_gpu(verdict)._replace(findings=tuple(broke)) if broke else verdict
        is_echo = verdict.source == "command" and echoes.is_echo(self._end_of_log())
        clock = execution.watch.clock
        until = clock.now() + _ECHO_WAITS
        with trace.ignoring(OSError):
            while is_echo and clock.now() < until and not self.meeting.downfall():
                clock.sleep(0.05)
            self.meeting.declare(self.number, verdict)
            first = self.meeting.downfall()
            is_first = not first or first.rank == self.number
            self._is_to_blame = verdict.source == "health" or (is_first and not is_echo)
            for finding in verdict.findings if not is_first else ():  # ranks stall together, and each has its tale
                messages.note(finding.summary, finding.evidence)
        return verdict

    def _await_all(self, context: Context) -> Changes:
        port = ports.reserve_one() if self.number == "0" else 0
        self.meeting.arrive(self.number, Arrived(context.allocation.node, os.uname().nodename, port))
        wait = Wait("the job's other nodes to be ready")
        while self.meeting.ready() < self.count or not (master := self.meeting.master()):
            self.execution.watch.pause(0.05)
            wait.tick()
        gpus = len(context.allocation.gpus)
        ours = {
            "MASTER_ADDR": _address(master),
            "MASTER_PORT": master.port,
            "NNODES": self.count,
            "NODE_RANK": self.number,
        }
        torchruns = {f"PET_{name}": value for name, value in (ours | {"NPROC_PER_NODE": gpus or 1}).items()}
        variables = ours | torchruns | {"GPUS_PER_NODE": gpus}
        return {**dict.fromkeys(_OF_SPUR), **{name: str(value) for name, value in variables.items()}}

    def _await_the_rest(self) -> None:
        """Soon after one node's script has ended, SPUR ends the others'."""
        with trace.ignoring(watch.Ended, OSError):
            self.meeting.finish(self.number)
            while self.meeting.passed() < self.count:
                while not self.execution.watch.doze(0.1, self.execution.lookout):
                    self.execution.command.reap()

    def _others_downfall(self) -> Verdict | None:
        first = self.meeting.downfall()
        if first is None:
            return None
        stall = self.execution.stall
        if stall and not self._is_ended_by_other and any(one.cause == stalls.CAUSE for one in first.verdict.findings):
            messages.note(*stall.report())
        self._is_ended_by_other = True
        return Verdict.cancelled(f"rank {first.rank} has failed")

    def _silence_elsewhere(self) -> float:
        """Often only one rank prints. The times are all the file server's."""
        root, submission = self.record.root, self.record.header.parent
        logs = (meeting.log_of(root, submission, str(rank)) for rank in range(self.count) if str(rank) != self.number)
        written = [status.st_mtime for status in map(fresh.status, logs) if status and status.st_size]
        return fresh.now(root.path) - max(written, default=0)

    def _end_of_log(self) -> str:
        self.execution.output.flush()
        with trace.ignoring(OSError), open(self.execution.output.files[0].alias, "rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - _END_OF_LOG, 0))
            return log.read().decode(errors="replace")
        return ""


def _address(master: Arrived) -> str:
    """A scheduler's name for a node need not be one that the network knows."""
    for name in (master.host, master.node):
        with trace.ignoring(OSError):
            socket.getaddrinfo(name, None)
            return name
    return master.host
