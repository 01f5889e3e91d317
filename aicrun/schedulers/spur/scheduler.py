"""SPUR's job control and allocation. Its GPU ids are PCI ranks, though it exports them as ROCr ordinals."""

import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

from aicrun import options, text
from aicrun.errors import Refusal, Unreachable
from aicrun.gpus.masks import ROCR
from aicrun.gpus.model import Gpu, Machine, listing
from aicrun.records.identity import Job
from aicrun.schedulers import hostlist
from aicrun.schedulers.base import Allocation, JobStatus, Origin, Place, Unmappable
from aicrun.schedulers.clients import Clients
from aicrun.schedulers.spur import site


class Spur(Clients):
    """The parts of job control in which SPUR differs from Slurm, and its GPUs."""

    name = "spur"
    leaks = ("SPUR_ARGV0_OVERRIDE",)

    def addressed(self) -> dict[str, str]:
        return {"SPUR_CONTROLLER_ADDR": self.settings.controller} if self.settings.controller else {}

    def command(self, program: str, cluster: str = "") -> list[str]:
        """`spur sbatch` reaches SPUR even where Slurm's commands come first on PATH."""
        return ["spur", program] if self.probe.find("spur") else [program]

    def lookup(self, job_id: str, cluster: str = "") -> list[JobStatus]:
        # An unknown id prints nothing, and so may a follower that is behind its leader.
        for delay in (0, 0.2, 0.4):
            time.sleep(delay)
            if jobs := self.parse(self.answer("scontrol", "show", "job", job_id)):
                return jobs
        return []

    def status(self, job: Job) -> list[JobStatus]:
        """An array's own id is only a view, which cannot be cancelled. Its tasks carry the token."""
        if job.array:
            return super().status(job._replace(id=""))
        found = super().status(job)
        if job.id and job.token and not (found or job.submitted):  # the token may be in its command, as squeue shows
            return [status for status in super().status(job._replace(id="")) if status.id == job.id]
        return found

    def name_for(self, script: str) -> str:
        return script

    def members(self, statuses: Sequence[JobStatus]) -> list[Job]:
        """Only GetJob says which jobs are the tasks of an array. squeue lists them, and never their parent."""
        rows = self.answer("squeue", "-h", "-u", self.probe.user, "-o", "%A %j").splitlines()
        live = dict(row.strip().partition(" ")[::2] for row in rows)
        found = []
        for status in statuses:
            alike = [job_id for job_id, name in live.items() if name == status.name and status.id not in live]
            tasks = [job_id for job_id in alike if self._get_job(job_id, [])["array"] == status.id]
            found += [task for job_id in tasks for task in self.lookup(job_id)] or [status]
        return super().members(found)

    def sent_from(self, origin: Origin) -> dict[str, bool]:
        listing = self.answer("squeue", "-h", "-t", "all", "-u", self.probe.user, "-o", "%A %V %Z")
        since = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(origin.since))
        rows = re.findall(r"(?m)^([0-9]+) ([0-9T:-]+) (.*)$", listing)
        return {job_id: origin.is_private for job_id, sent, folder in rows if sent >= since and origin.covers(folder)}

    def script_copies(self, status: JobStatus) -> int:
        """Unlike Slurm, it runs the batch script on every node."""
        return max(len(hostlist.expand(status.nodes)), 1)

    def submit_defaults(self, given: Sequence[options.Option]) -> list[str]:
        """Unlike Slurm, it does not send stderr after stdout."""
        output = options.last(given, "output")
        return [f"--error={output}"] if output and not options.last(given, "error") else []

    def knows_node(self, node: str) -> bool:
        """SPUR reports no cluster name, so this is how a job of another cluster is told from a forgotten one."""
        return node in self.answer("sinfo", "-h", "-N", "-o", "%N").split()

    def can_exclude(self, nodes: Sequence[str], script: str, argv: Sequence[str], env: Mapping[str, str]) -> bool:
        """There is no --test-only. For each node that is lost, enough with its partition and GPUs must be left."""
        from aicrun.schedulers import batch

        asked = batch.header(self.probe.read(script))[1] + batch.SBATCH.scan(argv)[0]
        if options.has(asked, "constraint", "reservation"):
            return False
        partition, count = options.last(asked, "partition"), options.last(asked, "nodes") or "1"
        excluded = hostlist.expand(options.last(asked, "exclude") or "")
        rows = (line.split("|") for line in self.answer("sinfo", "-h", "-N", "-o", "%N|%P|%T|%G").splitlines())
        working = [
            (name, (part, gres))
            for name, part, state, gres in (map(str.strip, row) for row in rows if len(row) == 4)
            if partition in (None, part) and re.match("idle|mix|alloc", state.lower())
        ]
        left = [kind for name, kind in working if name not in excluded]
        return text.is_number(count) and all(left.count(kind) >= int(count) for name, kind in working if name in nodes)

    def place(self) -> Place:
        job = self.probe.var("SPUR_JOB_ID") or ""
        return Place(job, self.probe.var("SPUR_STEP_ID") or "") if text.is_number(job) else Place()

    def allocation(self, machine: Machine) -> Allocation:
        job_id, step = self.place()
        if not job_id:
            raise Refusal(
                f"{self.probe.host} belongs to a SPUR cluster, and this process is in no job.",
                "Get one with `aicrun submit --gpus 1 -- CMD`, sbatch or srun.",
                "If SPUR does not manage this host's GPUs, pass --scheduler local.",
            )
        variable = self.probe.var("SPUR_JOB_GPUS")
        stated = None if variable is None else hostlist.indices("" if variable == "-1" else variable)
        evidence = [f"environment: SPUR_JOB_GPUS={'(unset)' if variable is None else variable}"]
        try:
            table: list[Gpu] | Unmappable = site.device_table(self.probe, machine)
        except Unmappable as error:
            table = error

        rest: list[Gpu] = []
        if self._masked():
            node = self.probe.var("SPUR_TARGET_NODE") or self.probe.host
            node_count = len(hostlist.expand(self.probe.var("SPUR_JOB_NODELIST") or node))
            gpus = list(machine.reachable)
            evidence.insert(0, f"kernel: spurd's private /dev/dri holds {listing(gpus)}")
            # Up to 0.8 a job without GPUs keeps its submitter's variable, so an empty folder settles it.
            if gpus and stated is not None and not _agree(gpus, stated, table):
                raise Refusal("cannot tell which GPUs are ours: /dev/dri and SPUR's variable disagree.", *evidence)
        else:
            node, node_count, ids = self._from_controller(job_id, stated, evidence)
            gpus = self._gpus_of(self._task_share(ids, step), table, evidence)
            rest = [gpu for gpu in self._gpus_of(ids, table, []) if gpu not in gpus]
        return Allocation(
            self.name,
            node,
            tuple(gpu for gpu in machine.gpus if gpu in gpus),
            tuple(evidence),
            Job(self.name, "", job_id, self.probe.user, submitted=self._submit_time(job_id)),
            step,
            {gpu.device: str(index) for index, gpu in enumerate(table)} if isinstance(table, list) else None,
            batch=bool(self.probe.var("SPUR_TARGET_NODE")) and not step,
            node_count=node_count,
            rest_of_job=tuple(rest),
        )

    def _masked(self) -> bool:
        def look() -> bool:
            with open("/proc/self/mountinfo", errors="replace") as mounts:
                return any(re.search(r" /dev/dri .* - tmpfs tmpfs ", line) for line in mounts)

        return self.probe.ask("tmpfs on /dev/dri", look)

    def _submit_time(self, job_id: str) -> str:
        """A job is not told its controller's address, so this may stay unknown."""
        try:
            known = site.controllers(self.probe, self.settings.controller) and self.lookup(job_id)
            return next((status.submitted for status in known or () if status.id == job_id), "")
        except Unreachable:
            return ""

    def _from_controller(
        self, job_id: str, stated: list[int] | None, evidence: list[str]
    ) -> tuple[str, int, list[int]]:
        job = self._get_job(job_id, evidence)
        nodes, host = hostlist.expand(job["nodes"]), self.probe.host
        counts = {int(gpu): count for gpu, count in job["gpus"].items()}
        evidence.insert(0, f"controller: job {job_id} has GPU ids {sorted(counts)} on {job['nodes'] or '(hidden)'}")

        def refusal(why: str, *advice: str) -> Refusal:
            return Refusal(f"cannot tell which GPUs are ours: {why}.", *evidence, *advice)

        if job["user"] != self.probe.user or not job["running"]:
            raise refusal(f"job {job_id} is not a running job of {self.probe.user}")
        if not nodes:
            raise refusal("the controller's reply is redacted", "Check that SPUR_AUTH_TOKEN is this user's.")
        names = [host, host.partition(".")[0]]
        if self.probe.var("SPURD_NODENAME") == host:
            names.append(self.probe.var("SPUR_TARGET_NODE") or host)
        node = next((name for name in names if name in nodes), None)
        if node is None:
            raise refusal(f"the job does not include {host}", "Start the command there: srun aicrun exec -- CMD")
        # The reply sums over nodes, so it speaks for this one only about ids that every node holds.
        certain = {gpu for gpu, count in counts.items() if count >= len(nodes)}
        if not counts or (stated is None and certain == set(counts)):
            return node, len(nodes), sorted(counts)
        if stated is None:
            raise refusal("the controller merges the GPUs of all the job's nodes, and they differ")
        if not set(stated) <= set(counts):
            raise refusal("SPUR's variable names GPUs outside the job")
        return node, len(nodes), stated

    def _get_job(self, job_id: str, evidence: list[str]) -> dict[str, Any]:
        controllers = site.controllers(self.probe, self.settings.controller)
        if not controllers:
            raise Refusal(
                f"only SPUR's controller knows the GPUs of job {job_id}, and its address is not set.",
                "Pass --controller HOST:PORT, or set SPUR_CONTROLLER_ADDR.",
            )

        def call() -> dict[str, Any]:
            from aicrun.schedulers.spur import rpc

            return rpc.get_job(controllers, int(job_id) & 0xFFFFFFFF)

        try:
            return self.probe.ask(f"GetJob {job_id}", call)
        except Unreachable as error:
            raise Refusal("cannot tell which GPUs are ours.", str(error), *evidence) from None

    def _task_share(self, ids: list[int], step: str) -> list[int]:
        """With several tasks on a node, each finds its slice in ROCR_VISIBLE_DEVICES."""
        share = (self.probe.var(ROCR) or "").split(",")
        several = step and self.probe.var("SPUR_NTASKS") not in (None, "1")
        return [int(word) for word in share] if several and set(share) <= set(map(str, ids)) else ids

    @staticmethod
    def _gpus_of(ids: list[int], table: list[Gpu] | Unmappable, evidence: list[str]) -> list[Gpu]:
        if not ids:
            return []
        if isinstance(table, Unmappable) or max(ids) >= len(table):
            why = str(table) if isinstance(table, Unmappable) else f"SPUR's table has no id {max(ids)}."
            raise Refusal(f"cannot tell which GPUs are ours: {why}", *evidence)
        evidence.append("SPUR's table: " + " ".join(f"{index}={table[index].name}" for index in ids))
        return [table[index] for index in ids]


def _agree(gpus: list[Gpu], ids: list[int], table: list[Gpu] | Unmappable) -> bool:
    if isinstance(table, Unmappable) or not table:
        return len(ids) == len(gpus)
    return {gpu for index, gpu in enumerate(table) if index in ids} == set(gpus)
