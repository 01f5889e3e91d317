"""Which CI run this is, and so what a run is called."""

import os
import time
from typing import NamedTuple

from aicrun import text
from aicrun.records import files
from aicrun.records.identity import Process, ancestors, environment_of, stat_of, uptime
from aicrun.records.record import RECORD_VARIABLE

BUILDKITE_MARKER = "BUILDKITE_BUILD_NUMBER"
_WORKSPACES = ("GITHUB_WORKSPACE", "CI_PROJECT_DIR", "BUILDKITE_BUILD_CHECKOUT_PATH")
_FORKED_WITHOUT_EXEC = 0x40  # the kernel's PF_FORKNOEXEC


class CiJob(NamedTuple):
    """The CI job that this process belongs to, in the same terms for every CI system."""

    marker: str  # the variable that every process of a step carries
    repository: str
    run: str
    attempt: str
    leg: str
    name: str
    url: str


class Names(NamedTuple):
    """What a run is called, and what it shares with other runs."""

    key: str
    artifacts: str  # shared by the stages and attempts of one CI run; empty outside CI
    stage: str
    url: str = ""


def detect(leg: str = "") -> CiJob | None:
    """Return the CI job that the variables describe, if any. `leg` overrides the name of its matrix leg."""

    def var(name: str) -> str:
        return os.environ.get(name, "").strip()

    if run := var("GITHUB_RUN_ID"):
        repository = var("GITHUB_REPOSITORY")
        # GitHub exports no matrix value, but each leg has its own tracking id.
        leg = leg or text.digest(var("RUNNER_TRACKING_ID") or var("RUNNER_NAME") + var("GITHUB_JOB"))
        url = f"{var('GITHUB_SERVER_URL') or 'https://github.com'}/{repository}/actions/runs/{run}"
        return CiJob("GITHUB_RUN_ID", repository, run, var("GITHUB_RUN_ATTEMPT") or "1", leg, var("GITHUB_JOB"), url)
    if run := var("CI_PIPELINE_ID"):  # a retry is a new job there
        leg = leg + var("CI_JOB_ID")
        return CiJob("CI_PIPELINE_ID", var("CI_PROJECT_PATH"), run, "1", leg, var("CI_JOB_NAME"), var("CI_JOB_URL"))
    if run := var(BUILDKITE_MARKER):
        repository = f"{var('BUILDKITE_ORGANIZATION_SLUG')}/{var('BUILDKITE_PIPELINE_SLUG')}"
        retries = var("BUILDKITE_RETRY_COUNT")
        attempt = str(int(retries) + 1) if text.is_number(retries) else "1"
        leg = leg or text.digest(var("BUILDKITE_JOB_ID"))
        name = var("BUILDKITE_STEP_KEY") or var("BUILDKITE_LABEL")
        return CiJob(BUILDKITE_MARKER, repository, run, attempt, leg, name, var("BUILDKITE_BUILD_URL"))
    return None


def on_runner() -> CiJob | None:
    """Return the CI job if this process is one of its steps.

    CI variables leak into jobs and nested commands, where there is no step to watch or report to.
    """
    inside = any(os.environ.get(name) for name in ("SLURM_JOB_ID", "SPUR_JOB_ID", RECORD_VARIABLE))
    return None if inside else detect()


def workspace() -> str:
    """Return the CI job's own folder, or "" outside CI."""
    return next(filter(None, map(os.environ.get, _WORKSPACES)), "")


def name_run(stage: str | None, command: tuple[str, ...], leg: str = "") -> Names:
    """Name a run after its CI job, or outside CI after the date and a random token."""
    job = detect(leg)
    work = stage or text.checksum(" ".join(command))
    if job is None:
        key = "-".join(filter(None, (time.strftime("%Y%m%d"), files.new_token()[:8], stage and text.slug(stage))))
        return Names(key, "", work)
    run = f"{text.slug(job.repository.replace('/', '_'))}-{text.slug(job.run)}"
    parts = (job.attempt, job.leg, stage or job.name or "run")
    return Names("-".join([run, *map(text.slug, parts)]), run, f"{job.repository}:{work}", job.url)


def step_processes() -> list[Process]:
    """Return our ancestors within the CI step, and then the process that gave it the job's variables.

    If one dies, the step is over. A runner signals only the step's first process, so that is often our only notice.
    """
    job = on_runner()
    if job is None:
        return []
    found = []
    for process in ancestors():
        found.append(process)
        # GitLab's script exports the variables itself, so /proc shows them neither in its shell nor in a subshell.
        if job.marker not in environment_of(process.pid) and not _is_fork(process):
            break
    return found


def process() -> Process | None:
    """Return the process that has started this step, if it is in sight. From within a container it is not."""
    job, step = on_runner(), step_processes()
    return step[-1] if job and step and job.marker not in environment_of(step[-1].pid) else None


def began() -> float | None:
    """Return the time at which GitHub's worker was started for this CI job, if that is known."""
    worker = process()
    return worker and time.time() - uptime() + (worker.started + 1) / os.sysconf("SC_CLK_TCK")


def _is_fork(process: Process) -> bool:
    """Return whether a process still runs its parent's program, as a subshell does."""
    stat = stat_of(process.pid)
    return bool(stat and stat.flags & _FORKED_WITHOUT_EXEC)
