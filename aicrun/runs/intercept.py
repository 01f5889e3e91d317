"""The far end of the shims: a script's docker, sbatch, srun or salloc call, fenced and put on record."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from aicrun import options, programs
from aicrun.containers import context as contexts
from aicrun.containers import shims
from aicrun.containers.context import Context
from aicrun.errors import Refusal
from aicrun.gpus.inventory import inventory
from aicrun.options import Option
from aicrun.probe import Probe
from aicrun.records import files
from aicrun.records.identity import Job, Process
from aicrun.records.record import Record, Submission
from aicrun.runs import environment, payload, placement
from aicrun.schedulers import batch, clients, detect
from aicrun.schedulers.base import tag

_ONLY_ASKS = ("help", "usage", "version", "test-only")
# With these the task is not a program on the node's own file system. Slurm's cgroup confines it.
_UNWRAPPABLE = ("multi-prog", "bcast", "container", "container-image", "container-name")


def serve(real: str, *arguments: str) -> int:
    name = os.path.basename(real)
    if name in shims.CONTAINER_PROGRAMS:
        _container([real, *arguments])
    record = Record.inherited()
    context = record.read("context", Context) if record else None
    if not (record and context):
        _become([real, *arguments], environment.for_scheduler())
    call = _SchedulerCall(real, list(arguments), record, context)
    return {"sbatch": call.sbatch, "srun": call.srun, "salloc": call.salloc, "scancel": call.scancel}[name]()


def _become(argv: list[str], env: dict[str, str]) -> NoReturn:
    import signal

    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that would be inherited
    os.execvpe(argv[0], argv, env)


def _container(argv: list[str]) -> NoReturn:
    from aicrun.containers import launch
    from aicrun.containers.scene import Scene

    env = environment.changed(environment.path_with(None))
    above = contexts.inherited()
    if above is None:  # PATH has travelled to another node or step, which owns other GPUs
        _become(programs.myself("exec", "--keep-job", "--", *argv) if launch.needs_gpus(argv) else argv, env)
    record, context = above
    prepared = launch.prepare(argv, Scene(context, inventory(Probe(), context.settings.vendor), record, direct=False))
    _become(prepared.argv if prepared else argv, env)


class _SchedulerCall:
    def __init__(self, real: str, arguments: list[str], record: Record, context: Context) -> None:
        self.real, self.arguments, self.record, self.root = real, arguments, record, record.root
        self.settings = context.settings._replace(timeout=0)
        self.scheduler = detect.named(context.allocation.scheduler, self.settings)
        self.token, self.env = files.new_token(), environment.for_scheduler()

    def sbatch(self) -> int:
        groups, rest = self._components(batch.SBATCH)
        given = [option for group in groups for option in group]
        wrapped = options.last(given, "wrap")
        if options.has(given, *_ONLY_ASKS) or (rest and (wrapped is not None or not os.path.exists(rest[0]))):
            self._unchanged()
        if wrapped is not None:
            name, source = "wrap", os.fsencode(f"#!/bin/sh\n{wrapped}\n")
        else:
            name, source = (
                (os.path.basename(rest[0]), Path(rest[0]).read_bytes()) if rest else ("sbatch", sys.stdin.buffer.read())
            )
        text = os.fsdecode(source)
        if self.scheduler.name == "slurm" and (not text.startswith("#!") or "\r\n" in text or "\0" in text):
            return subprocess.run(
                [self.real, *self.arguments], input=source, env=self.env
            ).returncode  # for its own words
        header, directives = batch.header(text if wrapped is None else "")
        given = directives + given

        copy = payload.script_path(self.root, f"{self.token}.original")  # sbatch also takes the text as it is now
        copy.write_bytes(source)
        shell = payload.interpreter(text) if self.scheduler.name == "slurm" else ["/bin/bash"]
        script = payload.write(self.root, self.token, payload.Payload((*shell, str(copy)), self.settings), header)
        first, *later = (options.words(o for o in group if o.name not in ("wrap", "")) for group in groups)
        first += [batch.comment_option(given, tag(self.token), self.root.run.url)]
        if not (options.last(given, "job-name") or os.environ.get("SBATCH_JOB_NAME")):
            first.append(f"--job-name={name}")  # as sbatch would have named it
        first += placement.exclusion(self.scheduler, given, script, first, self.env)[0]
        argv = [self.real, *first, *(word for group in later for word in (":", *group)), script, *rest[1:]]

        submission = self._write_ahead("sbatch", array=options.last(given, "array") is not None)
        with subprocess.Popen(argv, stdout=subprocess.PIPE, env=self.env) as process:
            for line in process.stdout or ():
                if job := clients.submitted_job(submission.job, line.decode(errors="replace")):
                    self.root.note_submission(submission := submission._replace(job=job))
                os.write(1, line)
        if process.returncode and (submission.job.id or not self.scheduler.find(self.token)):
            self.root.mark(f"excused-{self.token}")  # the script has seen this failure, and decides what it means
        return process.returncode if process.returncode >= 0 else 128 - process.returncode

    def srun(self) -> NoReturn:
        parts = _split(self.arguments, ":")
        scanned = [batch.SRUN.scan(part) for part in parts]
        given = [option for found, _ in scanned for option in found]
        if options.has(given, *_ONLY_ASKS) or not scanned[-1][1]:
            self._unchanged()
        in_job = os.environ.get("SLURM_JOB_ID") or options.last(given, "jobid")
        argv = [self.real, *([] if in_job else self._new_job("srun", given))]
        for at, (found, command) in enumerate(scanned):
            if command and not any(option.name in _UNWRAPPABLE for option in found):
                command = programs.myself("_task", str(self.record.path), *command)
            kept = found if in_job or at else [o for o in found if not self._is_replaced(o, argv)]
            argv += [*[":"] * bool(at), *options.words(kept), *command]
        _become(argv, self.env)

    def salloc(self) -> NoReturn:
        given, rest = batch.SALLOC.scan(self.arguments)
        if options.has(given, *_ONLY_ASKS):
            self._unchanged()
        ours = self._new_job("salloc", given)
        kept = options.words(option for option in given if not self._is_replaced(option, ours))
        _become([self.real, *ours, *kept, *rest], {**self.env, "PATH": os.environ["PATH"]})  # its sruns need the shims

    def scancel(self) -> NoReturn:
        """A job that the script itself cancels, such as a server, has not failed."""
        for submission in self.root.submissions():
            if submission.job.id and submission.job.id in self.arguments:
                self.root.mark(f"excused-{submission.job.token}")
        self._unchanged()

    def _components(self, grammar: options.Grammar) -> tuple[list[list[Option]], list[str]]:
        """A colon separates the parts of a heterogeneous job."""
        groups, rest = [], [":", *self.arguments]
        while rest[:1] == [":"]:
            given, rest = grammar.scan(rest[1:])
            groups.append(given)
        return groups, rest

    def _new_job(self, via: str, given: list[Option]) -> list[str]:
        if self.scheduler.name == "spur":  # its srun and salloc take no comment
            ours = [f"--job-name={options.last(given, 'job-name') or via}.{tag(self.token)}"]
        else:
            ours = [batch.comment_option(given, tag(self.token), self.root.run.url)]
        probe = payload.script_path(self.root, self.token)
        probe.write_text("#!/bin/sh\n")
        placing = [o for o in given if batch.SALLOC.spellings.get(o.name, "  ")[1] == "valued" and o.name != "mpi"]
        ours += placement.exclusion(self.scheduler, given, str(probe), batch.spelled(placing), self.env)[0]
        self._write_ahead(via)
        return ours

    @staticmethod
    def _is_replaced(option: Option, ours: list[str]) -> bool:
        return bool(option.name) and any(word.startswith(f"--{option.name}=") for word in ours)

    def _write_ahead(self, via: str, *, array: bool = False) -> Submission:
        scheduler = self.scheduler
        job = Job(scheduler.name, scheduler.cluster, "", scheduler.probe.user, self.token, array=array)
        self.root.note_submission(submission := Submission(job, via, Process.current()))
        if cancelled := self.root.cancellation():
            self.root.note_submission(submission._replace(rejected=True))
            raise Refusal(f"nothing was submitted, since this run is over ({cancelled.reason}).")
        return submission

    def _unchanged(self) -> NoReturn:
        _become([self.real, *self.arguments], self.env)


def _split(words: list[str], separator: str) -> list[list[str]]:
    parts: list[list[str]] = [[]]
    for word in words:
        if word == separator:
            parts.append([])
        else:
            parts[-1].append(word)
    return parts
