"""Slurm through pyslurm, for allocation, state and cancel.

The library is built for one Slurm release and can end the process on import, so each call runs in a child.
"""

import json
import os
import re
from collections.abc import Sequence
from typing import Any

from aicrun import programs, trace
from aicrun.errors import AicrunError, Unreachable
from aicrun.records import files
from aicrun.schedulers import hostlist
from aicrun.schedulers.base import JobStatus, Memory, carries
from aicrun.schedulers.slurm.scheduler import Slurm

_IMPORTED = "\0imported"


class PySlurm(Slurm):
    """Slurm, asked through pyslurm wherever that has a call for it."""

    def lookup(self, job_id: str, cluster: str = "") -> list[JobStatus]:
        if cluster and cluster != self.cluster:
            raise Unreachable(f"job {job_id} is on cluster {cluster}; pyslurm reaches only {self.cluster}.")
        return [files.decode(JobStatus, job) for job in self._ask("lookup", job_id)]

    def details(self, job_id: str) -> list[JobStatus]:
        return self.lookup(job_id)

    def find(self, token: str) -> list[str]:
        return list(self._ask("find", token))

    def node(self, name: str) -> dict[str, str]:
        return dict(self._ask("node", name))

    def send_cancel(self, job_ids: Sequence[str], cluster: str) -> None:
        self._ask("cancel", *(job_id for job_id in job_ids if "_" not in job_id))
        if tasks := [job_id for job_id in job_ids if "_" in job_id]:  # the library takes only plain ids
            super().send_cancel(tasks, cluster)

    def step_exists(self, job_id: str, step: str) -> bool:
        return bool(self._ask("step", job_id, step))

    def _ask(self, *request: str) -> Any:
        answer = self.probe.ask(f"pyslurm {request}", lambda: programs.call(programs.myself("_pyslurm", *request)))
        reply = programs.Reply(*answer)
        _, imported, result = reply.out.partition(_IMPORTED)
        if not imported:
            raise AicrunError(
                "pyslurm does not load.",
                reply.complaint.splitlines()[-1],
                "It needs a readable slurm.conf, and a release that matches Slurm's (22.5.x for Slurm 22.05).",
                "Install that release, or use --scheduler slurm.",
            )
        if reply.code:
            advice = "pyslurm must match Slurm's release." if re.search("rotocol|ersion", reply.err) else ""
            raise Unreachable(f"pyslurm failed: {reply.complaint.splitlines()[-1]}", advice)
        return json.loads(result.splitlines()[-1])


def serve(verb: str, *arguments: str) -> int:
    import pyslurm

    print(_IMPORTED, flush=True)
    answer: Any = None
    if verb == "lookup":
        answer = [_status(job) for job in _jobs(pyslurm, int(arguments[0]))]
    elif verb == "find":
        mine = (job for job in pyslurm.Jobs.load().values() if job.user_id == os.getuid())
        answer = [str(job.id) for job in mine if carries(f"{job.comment} {job.command}", arguments[0])]
    elif verb == "node":
        node = pyslurm.Node.load(arguments[0])
        gres = ",".join(f"{name}:{count}" for name, count in node.configured_gres.items())
        answer = {"NodeHostName": node.hostname, "Gres": gres}
    elif verb == "step":
        answer = int(arguments[1]) in pyslurm.JobSteps.load(int(arguments[0]))
    else:
        for job_id in arguments:
            with trace.ignoring(pyslurm.RPCError):  # the caller reads back
                pyslurm.Job(int(job_id)).cancel()
    print(json.dumps(files.encode(answer)))
    return 0


def _jobs(pyslurm: Any, job_id: int) -> list[Any]:
    try:
        job = pyslurm.Job.load(job_id)
    except pyslurm.RPCError as error:
        if "Invalid job id" in str(error):
            return []
        raise
    if job.array_id != job_id:
        return [job]
    return [task for task in pyslurm.Jobs.load().values() if task.array_id == job_id]


def _status(job: Any) -> JobStatus:
    layout = job.get_resource_layout_per_node() if job.state == "RUNNING" else {}
    return JobStatus(
        id=str(job.id),
        user=job.user_name,
        state=job.state,
        final=job.state in Slurm.final_states,
        reason="" if job.state_reason in (None, "None") else job.state_reason,
        nodes=job.allocated_nodes or "",
        name=job.name or "",
        comment=job.comment or "",
        submitted=str(job.submit_time),
        exit_code=job.exit_code or 0,
        signal=job.exit_code_signal or 0,
        preempted=bool(job.preempt_time),
        batch=job.is_batch_job,
        runs_script=not job.heterogeneous_offset,
        task=f"{job.id}_{job.array_task_id}" if job.array_id == job.id and job.array_task_id is not None else "",
        layout=tuple((node, _gres(share["gres"])) for node, share in layout.items()),
        memory=Memory(job.memory_per_node or 0, job.memory_per_cpu or 0),
        command=job.command or "",
        output=job.standard_output or "",
        errors=job.standard_error or "",
        indices=str(job.array_tasks_waiting or "" if job.array_task_id is None else job.array_task_id),
        array=str(job.array_id or ""),
    )


def _gres(items: dict[str, Any]) -> str:
    """Back into scontrol's words. pyslurm misreads a type such as 4090, so the count must add up."""

    def item(name: str, value: Any) -> str:
        with trace.ignoring(TypeError, AicrunError):
            if len(hostlist.indices(value["indexes"])) == int(value["count"]):
                return f"{name}:{value['count']}(IDX:{value['indexes']})"
        return f"{name}:unreadable"

    return ",".join(item(name, value) for name, value in items.items())
