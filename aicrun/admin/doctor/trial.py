"""Doctor's trial run: a command goes the whole way that a user's would."""

import json
import sys
from collections.abc import Sequence

from aicrun import programs, trace
from aicrun.admin.doctor import patient
from aicrun.admin.doctor.report import Check, Examination
from aicrun.ci.runner import Names
from aicrun.head.attach import RunAttachment
from aicrun.head.frames import Subscription
from aicrun.health.history import TRIAL_STAGE
from aicrun.node.exec import Execution
from aicrun.node.roles import Work
from aicrun.records import files
from aicrun.records.verdict import Verdict
from aicrun.runs.plan import Plan
from aicrun.runs.world import World
from aicrun.schedulers import detect
from aicrun.settings import Settings

QUEUE_PATIENCE = 60


def through_job(settings: Settings, options: Sequence[str]) -> Examination:
    limits = settings._replace(queue_timeout=settings.queue_timeout or QUEUE_PATIENCE, retries=0)
    verdict, log = _submit(_lenient(limits), tuple(options) or ("--gpus=1",))
    if not (verdict.job or options):  # it was rejected, as on a cluster without GPUs
        verdict, log = _submit(_lenient(limits), ())
    if found := _findings(log):
        shared = Check("shared state", "ok", f"job {verdict.job} on {verdict.node} read and wrote it")
        return found._replace(checks=(shared, *found.checks, _verdict(verdict.code, verdict.reason)))
    detail = "\n".join(verdict.explain())
    if verdict.source == "timeout":
        return Examination((Check("test job", "warning", detail, "Try again when a GPU is free."),))
    if verdict.job and not verdict.gpus and verdict.command_code is None and not log:
        fix = "Set AICRUN_STATE_DIR to a directory that all nodes mount, and install aicrun on such a one too."
        return Examination((Check("shared state", "failed", detail, fix),))
    fix = "Give sbatch options that work here: aicrun doctor -- -p PARTITION"
    return Examination((Check("test job", "failed", detail, fix),))


def through_exec(settings: Settings) -> list[Check]:
    """In a job or pod, or on a plain host. An exec needs a process of its own."""
    told = json.dumps(files.encode(_lenient(settings).anchored())).encode()
    reply = programs.call(programs.myself("_trial"), stdin=told, timeout=300)
    found = _findings(reply.out.encode(errors="replace")) or Examination(())
    return [*found.checks, _verdict(reply.code, reply.err.strip())]


def serve_exec() -> Verdict:
    settings = files.decode(Settings, json.load(sys.stdin))
    gpus = 0 if detect.survey(settings)[0].name == "local" else None  # on a plain host they may all be taken
    work = Work(tuple(programs.myself("_doctor", "here")), gpus, keep_job=True, stage=TRIAL_STAGE)
    verdict = Execution(work, settings).run()
    print(*verdict.explain(), sep="\n", file=sys.stderr)
    return verdict


def _lenient(settings: Settings) -> Settings:
    return settings._replace(check="warn", gpu_wait=0)


def _submit(settings: Settings, options: tuple[str, ...]) -> tuple[Verdict, bytes]:
    token = files.new_token()
    names = Names(f"doctor-{token[:8]}", "", TRIAL_STAGE)
    plan = Plan("submit", token, names, tuple(programs.myself("_doctor", "job")), options)
    attachment = RunAttachment(Subscription(names.key, plan), World(settings), local=True)
    said, answered = {"log": b"", "end": b""}, False
    for kind, data in attachment.frames():
        said[kind] = said.get(kind, b"") + data
        if not answered and patient.CALL.encode() in said["log"]:
            attachment.record.mark(patient.HEARD)
            answered = True
    return files.decode(Verdict, json.loads(said["end"])["verdict"]), said["log"]


def _findings(log: bytes) -> Examination | None:
    for line in log.splitlines():
        with trace.ignoring(ValueError):
            return files.decode(Examination, json.loads(line))
    return None


def _verdict(code: int, reason: str) -> Check:
    if code == patient.EXIT_CODE:
        return Check("verdict", "ok", f"a command that exits {code} is reported as {code}")
    detail = f"a command that exits {patient.EXIT_CODE} is reported as {code}: {reason}"
    return Check("verdict", "failed", detail, "Please report this, with the output of this command.")
