"""Slurm: gathers the facts about this node and task, and controls jobs through the client commands."""

import contextlib
import functools
import re
from collections.abc import Mapping, Sequence

from aicrun import text
from aicrun.errors import Refusal, Unreachable
from aicrun.gpus.model import Gpu, Machine
from aicrun.options import Option
from aicrun.records.identity import Job
from aicrun.schedulers import hostlist
from aicrun.schedulers.base import FINAL, Allocation, JobStatus, Place
from aicrun.schedulers.clients import Clients
from aicrun.schedulers.slurm import gres, ownership, place, site


class Slurm(Clients):
    name = "slurm"
    final_states = FINAL | {"PREEMPTED"}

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
        reply = self.call("scontrol", "-d", "show", "job", job_id, cluster=cluster)
        if "Invalid job id" in reply.err + reply.out and "JobId=" not in reply.out:
            return []
        if jobs := self.parse(reply.out):
            return jobs
        raise Unreachable(f"scontrol gave no answer about job {job_id}: {reply.complaint}")

    def node(self, name: str) -> dict[str, str]:
        """NodeHostName and Gres, among others. Empty for a name that Slurm does not know."""
        reply = self.call("scontrol", "show", "node", name)
        if reply.code and "not found" not in reply.out + reply.err:
            raise Unreachable(f"scontrol failed: {reply.complaint}")
        return dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", reply.out)))

    def history(self, job: Job) -> list[JobStatus]:
        fields = "--format=JobIDRaw,User,State,NodeList,Submit,Comment"
        found = []
        reply = (
            self.call("sacct", "-XnP", "-j", job.id, fields, cluster=job.cluster) if self.probe.find("sacct") else None
        )
        for line in reply.out.splitlines() if reply else ():
            with contextlib.suppress(ValueError):
                job_id, user, state, nodes, submitted, comment = line.split("|", 5)
                state = state.partition(" ")[0]  # CANCELLED by 1000
                final = state in self.final_states
                found.append(JobStatus(job_id, user, state, final, "", nodes, "", comment, submitted))
        return [status for status in found if status.is_of(job)]

    def submit_defaults(self, given: Sequence[Option]) -> list[str]:
        """Slurm would run a script again by itself after a node failure or preemption."""
        return [] if any(option.name == "requeue" for option in given) else ["--no-requeue"]

    def can_exclude(self, nodes: Sequence[str], script: str, argv: Sequence[str], env: Mapping[str, str]) -> bool:
        reply = self.probe.call(["sbatch", "--test-only", *argv, script], {**env, **self.pinned()})
        # Slurm also plans jobs onto nodes that are down, a year ahead.
        planned = re.search(r" on nodes (\S+)", reply.err)
        if reply.code or not planned:
            return False
        states = self.answer("sinfo", "-hN", "-n", planned[1], "-o", "%T")
        return not re.search(r"down|drain|fail|maint|inval|future|\*", states)

    def place(self) -> Place:
        return place.proven(self.probe) or place.claimed(self.probe)

    def allocation(self, machine: Machine) -> Allocation:
        try:
            return self._allocation(machine)
        except Unreachable as error:
            raise Refusal("cannot tell which GPUs are ours without Slurm's controller.", str(error)) from None

    def _allocation(self, machine: Machine) -> Allocation:
        proven = place.proven(self.probe)
        job_id, step = proven or place.claimed(self.probe)
        if not job_id:
            raise Refusal(
                f"{self.probe.host} belongs to a Slurm cluster, and this process is in no job.",
                "Get one with `aicrun submit --gpus 1 -- CMD`, sbatch or srun.",
                "If Slurm does not manage this host's GPUs, pass --scheduler local.",
            )
        evidence = [ownership.kernel_evidence(machine)]
        status, node = None, self.probe.var("SLURMD_NODENAME") or self.probe.host
        held, shared = None, False
        try:
            status = self._running(job_id)
        except Unreachable as error:
            if not proven:
                raise
            evidence.append(f"controller: {error}")
        if status:
            node = self._this_node(status, trust_variable=bool(proven))
            items = next((items for nodes, items in status.layout if node in hostlist.expand(nodes)), None)
            evidence.append(f"controller: job {job_id} has GRES={items or '(none)'} on {node}")
            held = None if items is None else gres.held(items)
            if shared := not held and gres.is_shared(items or ""):
                held = None  # shards are numbered among themselves: only the kernel knows the GPU
        if not proven and text.is_number(step) and not self._step_exists(job_id, step):
            step = ""  # inherited from the step that called sbatch

        table = None
        if held != []:
            try:
                table = self._table(machine, node)
                evidence += _mapping_evidence(table, held)
            except gres.Unmappable as error:
                evidence.append(f"gres.conf: {error}")
        name = "SLURM_STEP_GPUS" if text.is_number(step) else "SLURM_JOB_GPUS"
        variable = self.probe.var(name) if step == "batch" or text.is_number(step) else None
        if variable is None and text.is_number(step) and self.probe.var("SLURM_STEP_ID") == step:
            variable = ""  # Slurm removes it from a step that has no GPU
        if variable is not None:
            evidence.append(f"environment: {name}={variable}")

        gpus = ownership.owned(ownership.Facts(machine, step, held, table, variable, evidence))
        return Allocation(
            self.name,
            node,
            tuple(gpu for gpu in machine.gpus if gpu in gpus),
            tuple(evidence),
            Job(self.name, self.cluster, job_id, self.probe.user, submitted=status.submitted if status else ""),
            step,
            {gpu.device: str(index) for index, gpu in enumerate(table or ()) if gpu},
            batch=bool(status and status.batch) and step in ("batch", ""),
            shared=shared,
            node_count=len(hostlist.expand(status.nodes)) if status else 1,
        )

    def _running(self, job_id: str) -> JobStatus:
        status = next((status for status in self.lookup(job_id) if status.id == job_id), None)
        if status is None or status.state not in ("RUNNING", "CONFIGURING", "SIGNALING", "RESIZING"):
            state = status.state if status else "unknown to Slurm"
            raise Refusal(f"job {job_id} is {state}, so it owns no GPUs.", "Is SLURM_JOB_ID left over from it?")
        if status.user != self.probe.user:
            raise Refusal(f"job {job_id} belongs to {status.user}, not to {self.probe.user}.")
        return status

    def _this_node(self, status: JobStatus, *, trust_variable: bool) -> str:
        nodes, host = hostlist.expand(status.nodes), self.probe.host
        names = [host, host.partition(".")[0]]
        stated = self.probe.var("SLURMD_NODENAME")
        if stated in nodes and (stated in names or (trust_variable and len(nodes) == 1)):
            return stated
        # A node's name need not be its host name, and the variable may come from another node.
        for name in (*(n for n in (stated, *names) if n in nodes), *nodes[:64]):
            if name in names or self.node(name).get("NodeHostName") in names:
                return name
        raise Refusal(
            f"job {status.id} runs on {status.nodes}, and this is {host}.",
            "Start the command on the job's node: srun aicrun exec -- CMD",
        )

    def _step_exists(self, job_id: str, step: str) -> bool:
        return f"StepId={job_id}.{step} " in self.call("scontrol", "show", "step", f"{job_id}.{step}").out

    def _table(self, machine: Machine, node: str) -> list[Gpu | None]:
        def gpu_of(files: tuple[str, ...]) -> Gpu | None:
            known = next(filter(None, map(machine.by_node, files)), None)
            return known or next(filter(None, (machine.by_node(self.probe.resolve(file)) for file in files)), None)

        table = []
        for device in gres.devices(self.probe, machine, node, self.cluster, lambda: self.node(node).get("Gres", "")):
            gpu = gpu_of(device.files)
            if gpu is None and not (machine.hidden and any(self.probe.exists(file) for file in device.files)):
                raise gres.Unmappable(f"{device.files[0]} is none of this machine's {machine.vendor.upper()} GPUs.")
            table.append(gpu)
        return table


def _mapping_evidence(table: list[Gpu | None], held: list[int] | None) -> list[str]:
    pairs = [f"{i}={gpu.name if (gpu := table[i]) else 'hidden'}" for i in held or () if i < len(table)]
    return [f"gres.conf: IDX {' '.join(pairs)}"] if pairs else []
