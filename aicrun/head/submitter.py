"""Turning a plan into a job."""

import math
import os
import re
from collections.abc import Callable, Collection, Sequence

from aicrun import messages, options, text, waiting
from aicrun.errors import AicrunError, Unreachable, UsageError
from aicrun.head.command import TALKING, script_named
from aicrun.head.follower import LOST_REPLY
from aicrun.options import Option
from aicrun.records import files
from aicrun.records.record import TOKEN_VARIABLE, Record
from aicrun.runs import environment, log_folders, payload, placement, submissions
from aicrun.runs.plan import Plan
from aicrun.runs.watch import Watch
from aicrun.runs.world import World
from aicrun.schedulers import batch, hostlist
from aicrun.schedulers.base import Scheduler, tag
from aicrun.schedulers.clients import NotSubmitted

# Meant for some other sbatch call, or leaked from a job. Defaults such as SBATCH_PARTITION still count.
_STRAY = re.compile(
    r"(SBATCH|SPUR)_(WAIT|ARRAY_INX|CLUSTERS|OUTPUT|ERROR|INPUT|OPEN_MODE|EXPORT|REQUEUE|JOB_NAME)|SLURM_CLUSTERS"
)
_STRAY_IF_GPUS_GIVEN = re.compile(r"(SBATCH|SPUR)_(GRES|GPUS\w*)")
_SHAPING = ("gres", "gpus-per-task", "gpus-per-socket", "ntasks-per-gpu", "tres-per-task")  # clash with --gpus-per-node


class NowhereElse(AicrunError):
    """The job could only go back to a node that has just failed it."""


class Submitter:
    """One attempt's main job. `before_sending` is called once it is certain that there will be one."""

    def __init__(
        self, record: Record, plan: Plan, world: World, watch: Watch, before_sending: Callable[[], None] = lambda: None
    ) -> None:
        self.record, self.plan, self.world, self.watch = record, plan, world, watch
        self.before_sending = before_sending
        self.scheduler = world.scheduler()
        chosen = plan.settings.scheduler if plan.settings.scheduler != "auto" else self.scheduler.name
        check = "fail" if plan.settings.check == "auto" else plan.settings.check
        self.settings = plan.settings._replace(scheduler=chosen, check=check)
        self.given, operands = batch.SBATCH.scan(plan.options)
        if operands:
            raise UsageError(f"{operands[0]!r} is not an sbatch option. The command goes after `--`.")
        if unfit := [o.name for o in self.given if o.name in ("wrap", "test-only", "help", "usage", "version")]:
            raise UsageError(f"--{unfit[0]} makes no sense here: submit runs the command after `--`.")
        if broken := [o.name for o in self.given if "\n" in (o.value or "")]:
            raise UsageError(f"--{broken[0]} holds a line break, which would garble the scheduler's answers.")

    def submit(self, must_avoid: Collection[str] = (), would_avoid: Collection[str] = ()) -> None:
        token = files.new_token()
        env = {name: value for name, value in environment.for_scheduler().items() if not _STRAY.fullmatch(name)}
        env[TOKEN_VARIABLE] = self.record.header.token  # so that a teardown finds an sbatch that is in flight
        if self.plan.kind == "submit" and self.scheduler.queues:
            self._to_queue(token, env, must_avoid, would_avoid)
        elif must_avoid:
            raise NowhereElse
        else:
            self._to_this_host(token, env)

    def _to_this_host(self, token: str, env: dict[str, str]) -> None:
        is_run = self.plan.kind == "run"
        command, _, directives = (self.plan.command, [], []) if is_run else self._read_script()
        if ignored := [o.name for o in self.given if o.name not in (*batch.GPU_OPTIONS, "job-name", *TALKING)]:
            advice = "Set --scheduler if this host should have one."
            raise UsageError(
                f"--{ignored[0]} needs Slurm or SPUR, and {self.scheduler.probe.host} has neither.", advice
            )
        work = payload.Payload(
            command,
            self.settings._replace(timeout=0) if is_run else self.settings,  # the session times the whole of a run
            _gpu_count(directives + self.given),
            streamed=True,
            on_head=self.scheduler.queues,
            errors_to=str(self.record.path / "err") if is_run else "",
            local=True,
            role="run command" if is_run else "job script",
            forwarded=tuple(self.plan.env or ()),
            command_decides=self.plan.command_decides,
            within=self.plan.within,
        )
        script = payload.write(self.record, token, work)
        self._send(self.world.scheduler("local"), token, script, [f"--output={self.record.path}/log"], env)

    def _to_queue(
        self, token: str, env: dict[str, str], must_avoid: Collection[str], would_avoid: Collection[str]
    ) -> None:
        command, header, directives = self._read_script()
        own = [option for option in self.given if option.name not in TALKING]
        tasks = batch.array_size(directives + own)
        log_folders.make(directives + own)
        log_folders.warn_of_missing(directives + own)
        own += self._our_options(directives + own, bool(tasks))
        given = directives + own
        argv = [*batch.spelled(own), *self.scheduler.submit_defaults(given)]
        argv.append(batch.comment_option(given, tag(token), self.plan.names.url))
        if any(option.name in batch.GPU_OPTIONS for option in given):
            env = {name: value for name, value in env.items() if not _STRAY_IF_GPUS_GIVEN.fullmatch(name)}
        unset: tuple[str, ...] = ()
        if total := _gpus_that_would_spread(given, env):
            argv.append("--nodes=1")
            if not any(option.name in _SHAPING for option in given) and self.scheduler.miscounts_on_one_node():
                argv.append(f"--gpus-per-node={total}")
                unset = ("SLURM_GPUS_PER_NODE",)  # every srun in the job would ask for as many
        if (export := options.last(given, "export")) and not export.startswith("ALL"):
            named = [] if export == "NONE" else [export]
            argv.append("--export=" + ",".join([*named, *(self.plan.env or ()), "AICRUN_WORKTREE"]))

        work = payload.Payload(command, self.settings, streamed=True, forwarded=tuple(self.plan.env or ()), unset=unset)
        script = payload.write(self.record, token, work, header)
        excluding, excluded = placement.exclusion(self.scheduler, given, script, argv, env, [*must_avoid, *would_avoid])
        if not set(must_avoid) <= set(excluded):
            raise NowhereElse
        self._send(self.scheduler, token, script, argv + excluding, env, given)

    def _our_options(self, given: list[Option], array: bool) -> list[Option]:
        ours = {} if options.last(given, "job-name") else {"job-name": f"aicrun-{self.record.key}"[:200]}
        if not options.last(given, "output"):
            # Appends from several nodes to one NFS file lose data, so an array's tasks get a file each.
            log = str(self.record.path / "log")
            ours["output"] = log_folders.escaped(log, numbered=array, scheduler=self.scheduler.name)
            ours["open-mode"] = "append"
        return [Option(name, value, ()) for name, value in ours.items()]

    def _read_script(self) -> tuple[tuple[str, ...], list[str], list[Option]]:
        """The command to run, and its #SBATCH lines if it is a batch script."""
        first, *arguments = self.plan.command
        script = script_named(first)
        if script is None:
            return self.plan.command, [], []
        if script.directives and not self.plan.repo:  # like sbatch, run the text as it is now
            mode = 0o700 if os.access(script.path, os.X_OK) else 0o600
            copy = payload.save_script(self.record, f"{files.new_token()}.original", script.source, mode)
            script = script._replace(path=copy)
        return (*script.interpreter, script.path, *arguments), script.header, script.directives

    def _send(
        self,
        scheduler: Scheduler,
        token: str,
        script: str,
        argv: list[str],
        env: dict[str, str],
        given: Sequence[Option] = (),
    ) -> None:
        self.before_sending()
        tasks, name = batch.array_size(given), options.last(given, "job-name") or ""
        submission = submissions.write_ahead(self.record, scheduler, self.plan.kind, token, tasks, name)
        try:
            self.watch.check()
            with waiting.briefly(max(self.settings.timeout, LOST_REPLY) if self.settings.timeout else math.inf):
                submission = submission._replace(job=scheduler.submit(submission.job, script, argv, env))
        except Exception as error:
            if isinstance(error, NotSubmitted) or not isinstance(error, Unreachable):
                self.record.note_submission(submission._replace(rejected=True))
                raise
            messages.warn(str(error), "The job may exist all the same, so it is looked up and not sent again.")
            return
        try:
            submissions.note_id(self.record, submission, scheduler)
        except OSError:
            scheduler.cancel(submission.job, patience=0)  # nobody could find it again
            raise


def _gpu_count(given: list[Option]) -> int | None:
    wanted = options.last(given, *batch.GPU_OPTIONS)
    if wanted is None:
        return None
    count = "1" if wanted == "gpu" else wanted.rpartition(":")[2]
    if not text.is_number(count):
        raise UsageError(f"cannot read a number of GPUs from {wanted!r}.")
    return int(count)


def _gpus_that_would_spread(given: list[Option], env: dict[str, str]) -> str | None:
    """Slurm may split --gpus over nodes, and the command would see only the first one's."""
    named = hostlist.expand(options.last(given, "nodelist") or "")
    wants_total = options.last(given, "gpus") or env.get("SBATCH_GPUS")
    shaped = options.last(given, "nodes", "nodefile", "gpus-per-node", "ntasks-per-node")
    return None if shaped or len(named) > 1 else wants_total
