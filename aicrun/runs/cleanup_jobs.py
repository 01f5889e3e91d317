"""Short jobs that finish the teardown of killed execs on nodes where no guard did.

Only a process on the node can reach its engine, and a job is the one way there that needs no admin.
"""

import os
from collections.abc import Sequence

from aicrun import messages, programs, trace
from aicrun.errors import AicrunError, collected
from aicrun.records.identity import Job
from aicrun.records.record import Record
from aicrun.runs import batch_script, environment
from aicrun.runs.world import World
from aicrun.schedulers.base import tag
from aicrun.schedulers.clients import Clients
from aicrun.waiting import Wait

# Without --mem a job may take all of the node's memory, and so wait for its neighbours.
_SIZE = ("--nodes=1", "--ntasks=1", "--mem=512M", "--time=5")
_INHERITED = {"partition": "%P", "account": "%a", "qos": "%q", "reservation": "%v"}
_SLOWEST_POLL = 3


def run(records: Sequence[Record], world: World, timeout: float) -> list[str]:
    """Send one job to each node of these execs, and wait for them. Return what went wrong.

    A job that has not ended in time stays in the queue: the node may be full or drained, and nothing else would come.
    """
    by_node: dict[str, list[Record]] = {}
    for record in records:
        by_node.setdefault(record.progress().node, []).append(record)
    troubles: list[str] = []
    sent: list[tuple[Clients, Job, str]] = []
    for node, execs in by_node.items():
        with collected(troubles):
            killed = execs[0].progress().job
            if killed and isinstance(scheduler := world.scheduler(killed.scheduler), Clients):
                # The token is on file already, so a later teardown finds the job that an earlier one has sent.
                job = Job(killed.scheduler, killed.cluster, "", killed.user, execs[0].header.token)
                sent.append((scheduler, job, node))
                if all(status.final for status in scheduler.status(job)):
                    sent[-1] = scheduler, _submit(scheduler, job, killed, node, execs), node
    deadline = world.clock.now() + timeout
    for scheduler, job, node in sent:
        with collected(troubles):
            if not _await(scheduler, job, node, world, deadline):
                troubles.append(f"the job that cleans up {node} has not run yet, and stays in the queue")
    return troubles


def _submit(scheduler: Clients, job: Job, killed: Job, node: str, execs: list[Record]) -> Job:
    """Submit the job that tears down these execs on their node."""
    start = programs.myself("_teardown", *(str(record.path) for record in execs))
    script = batch_script.save_script(execs[0].root, job.token, programs.launcher_script(start))
    argv = [f"--nodelist={node}", *_SIZE, *_placement(scheduler, killed), f"--job-name={tag(job.token)}", "--chdir=/"]
    argv += [f"--output={os.devnull}", f"--error={os.devnull}"]
    # These would bring the run's own request along, and with it its GPUs.
    env = {name: value for name, value in environment.for_scheduler().items() if not name.startswith("SBATCH_")}
    job = scheduler.submit(job, script, argv, env)
    messages.note(f"job {job.id} removes what job {killed.id} has left on {node}")
    return job


def _placement(scheduler: Clients, killed: Job) -> list[str]:
    """Return the options that let the killed job onto its node, as long as the controller remembers it."""
    with trace.ignoring(AicrunError):
        columns = "|".join(["%A", *_INHERITED.values()])
        listing = scheduler.answer("squeue", "-h", "-t", "all", "-j", killed.id, "-o", columns, cluster=killed.cluster)
        for job_id, *values in ([cell.strip() for cell in line.split("|")] for line in listing.splitlines()):
            if job_id == killed.id:
                given = zip(_INHERITED, values, strict=False)
                return [f"--{name}={value}" for name, value in given if value not in ("", "(null)")]
    return []


def _await(scheduler: Clients, job: Job, node: str, world: World, deadline: float) -> bool:
    """Wait for the job, and return whether it has ended. A node that is down or drained is not waited for."""
    wait, delay = Wait(f"the job that cleans up {node}"), 0.25
    while live := [status for status in scheduler.status(job) if not status.final]:
        if world.clock.now() > deadline or live[0].reason.startswith("ReqNodeNotAvail"):
            return False
        world.clock.sleep(delay)
        wait.tick()
        delay = min(delay * 1.5, _SLOWEST_POLL)
    return True
