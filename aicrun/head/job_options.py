"""The options that `submit` gives sbatch: the user's as they are, and ours only where those leave room."""

import os
import re
from collections.abc import Mapping

from aicrun import fs, messages, options, text
from aicrun.errors import UsageError
from aicrun.head.command import TALKING, BatchScript
from aicrun.options import Option
from aicrun.records.record import Record
from aicrun.runs import submissions
from aicrun.runs.plan import Plan
from aicrun.schedulers import batch, hostlist
from aicrun.schedulers.base import Scheduler, tag

# A batch script gets these as it would from sbatch. They become options, since our own have to make room for them.
_OPTION_OF_VARIABLE = {
    "SBATCH_ARRAY_INX": "array",
    "SLURM_CLUSTERS": "clusters",
    "SBATCH_CLUSTERS": "clusters",
    "SBATCH_ERROR": "error",
    "SBATCH_EXPORT": "export",
    "SBATCH_INPUT": "input",
    "SBATCH_JOB_NAME": "job-name",
    "SBATCH_OPEN_MODE": "open-mode",
    "SBATCH_OUTPUT": "output",
}
# With any other command they are meant for some other sbatch call. Defaults such as SBATCH_PARTITION still count.
_STRAY = r"SBATCH_(WAIT|ARRAY_INX|CLUSTERS|INPUT|OPEN_MODE|REQUEUE|JOB_NAME)|(SBATCH|SPUR)_(OUTPUT|ERROR|EXPORT)"
_STRAY += "|SLURM_CLUSTERS"
_STRAY_IF_GPUS_GIVEN = r"SBATCH_(GRES|GPUS\w*)|SPUR_GRES"
_SHAPING = ("gres", "gpus-per-task", "gpus-per-socket", "ntasks-per-gpu", "tres-per-task")  # clash with --gpus-per-node
_SPREADING = ("nodes", "nodefile", "gpus-per-node", "ntasks-per-node")
# These say how a job queues and what is set aside for it. With no queue, the work is the same without them.
_FOR_THE_QUEUE = (
    *("account", "comment", "mail-type", "mail-user", "nice", "partition", "priority", "qos", "reservation", "wckey"),
    *("no-requeue", "requeue", "cpus-per-gpu", "cpus-per-task", "mem", "mem-per-cpu", "mem-per-gpu", "mincpus", "tmp"),
    "exclusive",
)
_TRUE_OF_PLAIN_HOST = ("--nodes=1", "--ntasks=1", "--ntasks-per-node=1", "--export=ALL")


class JobOptions:
    """`given` is all that counts, the script's lines included. `argv` is what goes on the command line."""

    def __init__(self, record: Record, plan: Plan, scheduler: Scheduler, script: BatchScript | None) -> None:
        self.record, self.plan, self.scheduler, self.script = record, plan, scheduler, script
        self.directives = script.directives if script else []
        typed = [option for option in batch.SBATCH.scan(plan.options)[0] if option.name not in TALKING]
        self.own = [*(_from_variables() if self.directives else ()), *typed]
        self.unset: tuple[str, ...] = ()  # variables that only our options bring into the job
        self.has_own_log = bool(options.last(self.given, "output")) or self._keeps_default_log()

    @property
    def given(self) -> list[Option]:
        return self.directives + self.own

    def without_strays(self, env: Mapping[str, str]) -> dict[str, str]:
        asks_for_gpus = any(option.name in batch.GPU_OPTIONS for option in self.own)
        pattern = f"{_STRAY}|{_STRAY_IF_GPUS_GIVEN}" if asks_for_gpus else _STRAY
        strays = sorted(name for name in env if re.fullmatch(pattern, name))
        if ignored := [name for name in strays if not (self.directives and name in _OPTION_OF_VARIABLE)]:
            messages.warn(
                f"ignoring {', '.join(ignored)}, which may be meant for another sbatch call.",
                "If it is meant for this job, give submit the option itself.",
            )
        return {name: value for name, value in env.items() if name not in strays}

    def complete(self, token: str, env: Mapping[str, str]) -> list[str]:
        """Adds ours, and returns the command line."""
        if not options.last(self.given, "job-name"):
            name = self.script and self.scheduler.name_for(self.script.typed)
            self._add("job-name", name or f"aicrun-{self.record.key}"[:200])
        if not self.has_own_log:
            # Appends from several nodes to one NFS file lose data, so an array's tasks get a file each.
            log, is_array = str(self.record.path / "log"), bool(batch.array_size(self.given))
            self._add("output", submissions.log_pattern(log, numbered=is_array, scheduler=self.scheduler.name))
            if options.last(self.given, "open-mode") != "append":
                self._add("open-mode", "append")
                self.unset += ("SLURM_OPEN_MODE",)  # every `srun --output` in the job would append too
        self._keep_gpus_together(env)
        self._export_ours()
        defaults = self.scheduler.submit_defaults(self.given)
        if self.script and self.script.directives and self.has_own_log:
            defaults = [word for word in defaults if not word.startswith("--error=")]
        if self.script and self.script.mentions(r"scontrol\s+requeue"):
            defaults = [word for word in defaults if word != "--no-requeue"]
        return [
            *batch.spelled(self.own),
            *defaults,
            *batch.comment_if_free(self.given, tag(token), self.plan.names.url),
        ]

    def _add(self, name: str, value: str) -> None:
        self.own.append(Option(name, value, ()))

    def _keeps_default_log(self) -> bool:
        """sbatch's own, in the job's directory. Where a node may not see that, only a script that needs it gets it."""
        folder = os.path.abspath(options.last(self.given, "chdir") or ".")
        if self.script is None or self.plan.per_node or not os.access(folder, os.W_OK):
            return False
        if self.script.mentions(r"\b(slurm|spur)-\S*\.out|StdOut"):
            return True
        mount = fs.mount_of(self.record.path / folder)
        is_shared = mount.may_be_remote or mount == fs.mount_of(self.record.path)
        return bool(self.script.directives) and is_shared and not self.plan.has_worktree

    def _keep_gpus_together(self, env: Mapping[str, str]) -> None:
        """Slurm may split --gpus over nodes, and one command would see only the first one's."""
        total = options.last(self.own, "gpus") or (None if self.directives else env.get("SBATCH_GPUS"))
        named = hostlist.expand(options.last(self.given, "nodelist") or "")
        if not total or len(named) > 1 or options.last(self.given, *_SPREADING):
            return
        has_tasks = options.last(self.given, "ntasks") not in (None, "1")
        if has_tasks and (self.directives or self.scheduler.rejects([*batch.spelled(self.own), "--nodes=1"], env)):
            return
        self._add("nodes", "1")
        if not options.last(self.given, *_SHAPING) and self.scheduler.miscounts_on_one_node():
            self._add("gpus-per-node", total)
            self.unset += ("SLURM_GPUS_PER_NODE",)  # every srun in the job would ask for as many

    def _export_ours(self) -> None:
        export = options.last(self.given, "export")
        ours = [
            *(self.plan.env or ()),
            *(["AICRUN_WORKTREE", "GIT_CEILING_DIRECTORIES"] if self.plan.has_worktree else []),
        ]
        if export and ours and not export.startswith("ALL"):
            self._add("export", ",".join(ours if export in ("NONE", "NIL") else [export, *ours]))


def gpus_on_plain_host(flags: list[Option], script: BatchScript | None) -> int | None:
    """Return how many GPUs are asked for, and refuse whatever else would need a scheduler."""
    asked = [*_lines_that_matter(script), *flags]
    if unfit := [option for option in asked if not _works_on_plain_host(option)]:
        raise UsageError(
            f"--{unfit[0].name} needs Slurm or SPUR, and {os.uname().nodename} has neither.",
            f"An #SBATCH line of {script.typed}, or a variable, sets it." if script and unfit[0] not in flags else "",
            "Leave it out, or set --scheduler if this host should have one.",
        )
    return _gpu_count(asked)


def timeout_on_plain_host(script: BatchScript | None, timeout: float) -> float:
    """Return the command's time limit. With no scheduler to end it, a script's --time counts as a --timeout."""
    limits = (timeout, batch.time_limit(script.directives) if script else 0)
    return min(filter(None, limits), default=0)


def _from_variables() -> list[Option]:
    """Return the options that sbatch would take from variables. They beat a script's lines."""
    return [Option(name, os.environ[var], ()) for var, name in _OPTION_OF_VARIABLE.items() if os.environ.get(var)]


def _lines_that_matter(script: BatchScript | None) -> list[Option]:
    """Return the options of a batch script that would change its work on a plain host. --time is honoured."""
    if script is None or not script.directives:
        return []
    if any(re.match(r"#SBATCH\s+(hetjob|packjob)\b", line) for line in script.header):
        raise UsageError(f"{script.typed} is a heterogeneous job, which needs Slurm.")
    given = (*script.directives, *_from_variables())
    return [option for option in given if option.name not in (*_FOR_THE_QUEUE, "time")]


def _works_on_plain_host(option: Option) -> bool:
    if option.name in ("gres", "tres-per-task"):
        return bool(re.fullmatch(r"(gres[:/])?gpu(:[^,]*)?", option.value or ""))
    is_known = option.name in (*batch.GPU_OPTIONS, "job-name", *TALKING)
    return is_known or f"--{option.name}={option.value}" in _TRUE_OF_PLAIN_HOST


def _gpu_count(given: list[Option]) -> int | None:
    wanted = options.last(given, *batch.GPU_OPTIONS)
    if wanted is None:
        return None
    count = "1" if wanted == "gpu" else wanted.rpartition(":")[2]
    if not text.is_number(count):
        raise UsageError(f"cannot read a number of GPUs from {wanted!r}.")
    return int(count)
