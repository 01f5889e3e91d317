"""Slurm, asked and controlled through its client commands."""

import functools
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from aicrun import trace
from aicrun.errors import Refusal, Unreachable, UsageError
from aicrun.gpus.model import Machine
from aicrun.records.identity import Job
from aicrun.schedulers import hostlist
from aicrun.schedulers.base import FINAL, RUN_CANCELLED, Allocation, JobStatus, Origin, Place
from aicrun.schedulers.clients import Clients
from aicrun.schedulers.slurm import crashes, place, site
from aicrun.schedulers.slurm.allocation import Resolver

if TYPE_CHECKING:
    from aicrun.options import Option


class Slurm(Clients):
    """The parts of job control in which Slurm differs from SPUR. Resolver works out the GPUs."""

    name = "slurm"
    final_states = FINAL | {"PREEMPTED", "REVOKED"}
    runs_script_once = checks_scripts = names_steps = reports_grants = loads_plugins = True

    def pinned(self) -> dict[str, str]:
        return {"SLURM_TIME_FORMAT": "%s"}  # a submit time must read the same in every time zone

    def command(self, program: str, cluster: str = "") -> list[str]:
        return [program, f"--clusters={cluster}"] if cluster and cluster != self.cluster else [program]

    @functools.cached_property
    def cluster(self) -> str:
        if conf := site.slurm_conf(self.probe):
            found = re.search(r"(?im)^\s*ClusterName\s*=\s*([^\s#]+)", self.probe.read_or(conf))
            if found:
                return found[1].lower()
        found = re.search(r"(?m)^ClusterName\s*= (\S+)", self.answer("scontrol", "show", "config"))
        return found[1].lower() if found else ""

    def lookup(self, job_id: str, cluster: str = "") -> list[JobStatus]:
        found = self._show_job(job_id, cluster=cluster, is_local=True)
        if found and not any(status.siblings or status.state == "REVOKED" for status in found):
            return found
        return self._lookup_in_federation(job_id, cluster)

    def _lookup_in_federation(self, job_id: str, cluster: str) -> list[JobStatus]:
        found = self._show_job(job_id, cluster=cluster)
        if all(status.state != "REVOKED" for status in found):
            return found
        copies = self._show_job(job_id, "--sibling", cluster=cluster)
        if running := [status for status in copies if status.state != "REVOKED"]:
            return running
        if silent := {name for status in copies for name in status.siblings} - {cluster or self.cluster}:
            raise Unreachable(f"job {job_id} has moved to the cluster {min(silent)}, which says nothing of it.")
        return found

    def details(self, job_id: str) -> list[JobStatus]:
        """With the layout. For that scontrol also fetches the whole node table, so only resolution asks for it."""
        try:
            with crashes.no_core_file():
                return self._show_job(job_id, "-d", is_local=True)
        except crashes.Crashed:
            return self.lookup(job_id)

    def _show_job(self, job_id: str, *options: str, cluster: str = "", is_local: bool = False) -> list[JobStatus]:
        """Unless it is told to stay local, scontrol first asks the controller whether there is a federation."""
        variables = {"SCONTROL_LOCAL": "1"} if is_local else {}
        reply = self.call("scontrol", *options, "show", "job", job_id, cluster=cluster, **variables)
        if "Invalid job id" in reply.err + reply.out and "JobId=" not in reply.out:
            return []
        if jobs := self.parse(reply.out):
            return jobs
        crashes.check(reply)
        raise Unreachable(f"scontrol gave no answer about job {job_id}: {reply.complaint}")

    def node(self, name: str) -> dict[str, str]:
        """NodeHostName and Gres, among others. Empty for a name that Slurm does not know."""
        reply = self.call("scontrol", "show", "node", name)
        if reply.code and "not found" not in reply.out + reply.err:
            raise Unreachable(f"scontrol failed: {reply.complaint}")
        return dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", reply.out)))

    def step_exists(self, job_id: str, step: str) -> bool:
        return f"StepId={job_id}.{step} " in self.call("scontrol", "show", "step", f"{job_id}.{step}").out

    def step_name(self, job_id: str, step: str) -> str:
        found = re.search(r" Name=(\S+)", self.call("scontrol", "show", "step", f"{job_id}.{step}").out)
        return found[1] if found else ""

    def interrupt(self, job: Job) -> None:
        if running := [status.task or status.id for status in self.status(job) if status.state == "RUNNING"]:
            self.call("scancel", "--batch", f"--signal={RUN_CANCELLED}", *running, cluster=job.cluster)

    def sent_from(self, origin: Origin) -> dict[str, bool]:
        columns = "ArrayJobID:24,AllocSID:24,SubmitTime:24,AllocNodes:256,WorkDir:1024"
        listing = self.answer("squeue", "-h", "-t", "all", "-u", self.probe.user, "-O", columns)
        # The controller names the host by its address, and that may be the loopback.
        ours = {(name, str(session)) for host, session in origin.sessions for name in (_short(host), "localhost")}
        found = {}
        for job_id, session, sent, host, folder in re.findall(
            r"(?m)^([0-9]+) +([0-9]+) +([0-9]+) +(\S+) +(.*)", listing
        ):
            is_sessions = (_short(host), session) in ours
            if float(sent) >= origin.since and (is_sessions or origin.covers(folder.rstrip())):
                found[job_id] = is_sessions or origin.is_private
        return found

    def memory(self) -> float:
        """MinJobAge, where 0 means for ever."""
        with trace.ignoring(Unreachable):
            found = re.search(r"(?m)^MinJobAge\s*= ([1-9][0-9]{0,9})", self.answer("scontrol", "show", "config"))
            if found:
                return int(found[1])
        return super().memory()

    def history(self, job: Job) -> list[JobStatus] | None:
        from aicrun.schedulers.slurm import accounting

        if not self.probe.find("sacct"):
            return None
        reply = self.call("sacct", "-XnP", "-j", job.id, f"--format={accounting.FIELDS}", cluster=job.cluster)
        if accounting.is_disabled(reply):
            return None
        if reply.code:
            raise Unreachable(f"sacct failed: {reply.complaint}")
        return [status for status in accounting.parse(reply.out, self.final_states) if status.is_of(job)]

    def log_pattern(self, path: str, *, numbered: bool) -> str:
        if "\\" not in path:
            return super().log_pattern(path, numbered=numbered)
        if numbered:  # A backslash turns every % off.
            raise UsageError(f"Slurm cannot give an array's tasks a log each in {path}: the path holds a backslash.")
        return path.replace("\\", "\\\\")

    def submit_defaults(self, given: Sequence["Option"]) -> list[str]:
        """Slurm would run a script again by itself after a node failure or preemption."""
        return [] if any(option.name == "requeue" for option in given) else ["--no-requeue"]

    def miscounts_on_one_node(self) -> bool:
        """26.05 does so if other nodes have the rest free, and 24.11 does not. Those between are not trusted."""
        release = re.search(r"([0-9]+)\.[0-9]+\.[0-9]+", self.probe.call(["scontrol", "--version"]).out)
        return bool(release and int(release[1]) >= 25)

    def rejects(self, argv: Sequence[str], env: Mapping[str, str]) -> bool:
        return bool(self.probe.call(["sbatch", "--test-only", *argv, "--wrap=true"], env).code)

    def can_exclude(self, nodes: Sequence[str], script: str, argv: Sequence[str], env: Mapping[str, str]) -> bool:
        reply = self.probe.call(["sbatch", "--test-only", *argv, script], {**env, **self.pinned()})
        # Slurm also plans jobs onto nodes that are down, a year ahead.
        planned = re.search(r" on nodes (\S+)", reply.err)
        if reply.code or not planned:
            return False
        states = self.call("sinfo", "-hN", "-n", planned[1], "-o", "%T")
        if states.code:  # with PrivateData=nodes, only the planned start tells
            start = re.search(r" to start at ([0-9]+) ", reply.err)
            return bool(start and int(start[1]) < time.time() + 300 * 86400)
        return not re.search(r"down|drain|fail|maint|inval|future|\*", states.out)

    def client_files(self) -> Iterator[str]:
        return site.client_files(self.probe)

    def job_nodes(self) -> list[str]:
        """Return the nodes of the job that this process is in, in the order of their ranks."""
        return hostlist.expand(os.environ["SLURM_JOB_NODELIST"])

    def node_rank(self) -> str:
        return str(self.job_nodes().index(os.environ["SLURMD_NODENAME"]))

    def node_count(self) -> int:
        return len(self.job_nodes())

    def place(self) -> Place:
        return place.proven(self.probe) or place.claimed(self.probe)

    def allocation(self, machine: Machine) -> Allocation:
        try:
            return Resolver(self, self.probe).resolve(machine)
        except Unreachable as error:
            raise Refusal("cannot tell which GPUs are ours without Slurm's controller.", str(error)) from None


def _short(host: str) -> str:
    return host.partition(".")[0]
