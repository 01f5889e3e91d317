"""One node's part in --per-node: it starts when all are ready, and ends when any has failed."""

import os
import socket
from typing import TYPE_CHECKING

from aicrun import messages, trace
from aicrun.containers.context import Context
from aicrun.node import ports
from aicrun.node.execution import Execution
from aicrun.node.ranks import launcher
from aicrun.node.roles import JobScript
from aicrun.node.supervising import stalls
from aicrun.records import nfs
from aicrun.records.verdict import Verdict
from aicrun.runs import judge, rendezvous, watch
from aicrun.runs.environment import Changes
from aicrun.runs.rendezvous import ReadyRank, Rendezvous, log_of
from aicrun.schedulers import hostlist
from aicrun.waiting import Wait

if TYPE_CHECKING:
    from aicrun.node.steps.workspace import Workspace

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


class Rank(JobScript):
    """The role of each of the `count` execs of --per-node."""

    def __init__(self, workspace: "Workspace | None", keeps_failure: float, count: int) -> None:
        super().__init__(workspace, keeps_failure)
        self._count = count
        self._is_ended_by_other = False
        self._is_to_blame = True

    def begin(self, execution: Execution) -> None:
        meeting = Rendezvous.of(execution.record)
        execution.watch.add(watch.on_file(lambda: self._others_downfall(execution, meeting)))

    def before_command(self, execution: Execution, context: Context) -> Changes:
        """Wait until all ranks are ready, and return the variables by which they find each other."""
        meeting, number = Rendezvous.of(execution.record), execution.record.header.rank
        port = ports.reserve_one() if number == "0" else 0
        meeting.arrive(number, ReadyRank(context.allocation.node, os.uname().nodename, port))
        wait = Wait("the job's other nodes to be ready")
        while meeting.ready() < self._count or not (master := meeting.master()):
            execution.watch.pause(0.05)
            wait.tick()
        gpus = len(context.allocation.gpus)
        ours = {
            "MASTER_ADDR": _address(master),
            "MASTER_PORT": master.port,
            "NNODES": self._count,
            "NODE_RANK": number,
        }
        torchruns = {f"PET_{name}": value for name, value in (ours | {"NPROC_PER_NODE": gpus or 1}).items()}
        variables = ours | torchruns | {"GPUS_PER_NODE": gpus}
        return {**dict.fromkeys(_OF_SPUR), **{name: str(value) for name, value in variables.items()}}

    def is_to_blame(self) -> bool:
        return self._is_to_blame

    def silence_elsewhere(self, execution: Execution) -> float:
        """Return the time since another rank has printed, by the file server's clock. Often only one prints."""
        root, header = execution.record.root, execution.record.header
        others = (str(rank) for rank in range(self._count) if str(rank) != header.rank)
        logs = (log_of(root, header.parent, rank) for rank in others)
        written = [status.st_mtime for status in map(nfs.status, logs) if status and status.st_size]
        return nfs.now(root.path) - max(written, default=0)

    def _agree_with_other_nodes(self, execution: Execution, verdict: Verdict) -> Verdict:
        meeting, number = Rendezvous.of(execution.record), execution.record.header.rank
        if not verdict.code:
            with trace.ignoring(watch.Ended, OSError):  # this rank has passed, whatever ends the wait
                meeting.finish(number)
                while meeting.passed() < self._count:  # soon after one node's script has ended, SPUR ends the others'
                    execution.await_news(0.1)
            return verdict
        verdict = execution.placed(verdict)
        if self._is_ended_by_other:
            # A rank whose GPU has broken may only hang, until another's wait for it runs out.
            broke = execution.broken_gpus()
            self._is_to_blame = bool(broke)
            return judge.with_broken_gpu(verdict)._replace(findings=tuple(broke)) if broke else verdict
        is_echo = verdict.source == "command" and rendezvous.is_secondary_failure(execution.end_of_output(_END_OF_LOG))
        clock = execution.watch.clock
        until = clock.now() + _ECHO_WAITS
        with trace.ignoring(OSError):
            while is_echo and clock.now() < until and not meeting.first_failure():
                clock.sleep(0.05)
            meeting.declare(number, verdict)
            first = meeting.first_failure()
            is_first = not first or first.rank == number
            self._is_to_blame = verdict.source == "health" or (is_first and not is_echo)
            for finding in verdict.findings if not is_first else ():  # ranks stall together, and each has its tale
                messages.note(finding.summary, finding.evidence)
        return verdict

    def _others_downfall(self, execution: Execution, meeting: Rendezvous) -> Verdict | None:
        first = meeting.first_failure()
        if first is None:
            return None
        if not self._is_ended_by_other and any(one.cause == stalls.CAUSE for one in first.verdict.findings):
            execution.report_stall()
        self._is_ended_by_other = True
        return Verdict.cancelled(f"rank {first.rank} has failed")


def _address(master: ReadyRank) -> str:
    """A scheduler's name for a node need not be one that the network knows."""
    for name in (master.host, master.node):
        with trace.ignoring(OSError):
            socket.getaddrinfo(name, None)
            return name
    return master.host
