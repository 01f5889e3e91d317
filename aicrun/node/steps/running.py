"""One step, in a process of its own: claim it, read its order, and run that under an exec below the run's."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from aicrun import messages, programs, secrets, trace
from aicrun.clock import Clock
from aicrun.containers import context as contexts
from aicrun.errors import AicrunError, Unreachable
from aicrun.node.execution import Execution, Role
from aicrun.node.steps.console import Console
from aicrun.node.steps.workspace import Workspace
from aicrun.node.work import Work
from aicrun.records import nfs
from aicrun.records.record import Record
from aicrun.records.verdict import Verdict
from aicrun.runs import judge, watch
from aicrun.runs.lease import Lease
from aicrun.runs.steps import Order, StepFolder, StepResult
from aicrun.runs.submissions import StepJobs
from aicrun.waiting import Wait

if TYPE_CHECKING:
    from aicrun.node.imaging.box import Box

_ORDER_PATIENCE = 120
_LAST_WORDS = 2  # a `tee` in the background may not have written everything yet
_PATH_IN_BOX = 'PATH=$AICRUN_PATH_FRONT${AICRUN_PATH:-$PATH}; exec "$@"'
_SCRIPT_IN_BOX = """exec "$(command -v bash || echo sh)" -eo pipefail -c 'eval "$AICRUN_SCRIPT"'"""
_BASH = ("bash", "--noprofile", "--norc", "-eo", "pipefail")
_ANY_SHELL = ("sh", "-c", "if command -v bash >/dev/null; then exec bash; else exec sh; fi")


def run(step: StepFolder, host: Record, directory: str) -> None:
    os.setsid()
    with trace.ignoring(OSError):
        os.chdir(directory)  # an earlier step may have made it anew
    messages.redirect(step.log_message)
    see_through(step, Clock(), lambda order: _carry_out(order, step, host))


def see_through(step: StepFolder, clock: Clock, work: Callable[[Order], StepResult]) -> None:
    if not step.claim():
        return
    try:
        result = work(_await_order(step, clock))
    except watch.Ended as ended:
        result = StepResult(ended.verdict)
    except Exception as error:
        trace.failure(error)
        result = StepResult(Verdict.of_error(error))
    step.finish(result)


def _await_order(step: StepFolder, clock: Clock) -> Order:
    """The claim is on file by now. So a client that cancels later waits for our result, and we find an earlier one."""
    began = clock.now()
    while (waited := clock.now() - began) < _ORDER_PATIENCE:
        if cancelled := step.cancellation():
            raise watch.Ended(cancelled)
        if order := step.take_order():
            return order
        clock.sleep(0.005 if waited < 1 else 0.1)
    raise Unreachable("the step's client was lost before it had said what to run.")


def _carry_out(order: Order, step: StepFolder, host: Record) -> StepResult:
    context = contexts.nearest(host)
    if context is None:
        raise AicrunError(f"{host.path} cannot be read, so the run's GPUs are not known.")
    grace = context.settings.grace if order.grace is None else order.grace
    settings = context.settings.handed_down()._replace(timeout=order.timeout, grace=grace)
    settings = settings._replace(stall_timeout=0 if order.is_shell else order.stall or context.settings.stall_timeout)
    box = None if order.container else _box_of(host)
    secrets.learn_from(order.script or "")
    with Console(step, order) as console, Workspace(host.root, order.ci, order.env or {}) as workspace:
        work = _work_in_box(order, workspace) if box else Work(_command(order, workspace))
        work = work._replace(keep_job=True, role="step", streamed=not order.screen, keeps=True)
        verdict = Execution(work, settings, host, Step(step, order, host, console, workspace, box)).run()
    if not order.is_shell:
        verdict = verdict._replace(log=str(step.path / "log"))
        host.log_message("note", f"step {verdict.word}: {verdict.reason}\nlog: {verdict.log}")
    return StepResult(verdict)


class Step(Role):
    """The role of a step's or a shell's exec. Its client can end it, and gets the files that it has written."""

    def __init__(
        self, folder: StepFolder, order: Order, host: Record, console: Console, workspace: Workspace, box: "Box | None"
    ) -> None:
        self._folder, self._order, self._host = folder, order, host
        self._console, self._workspace, self._box = console, workspace, box

    def begin(self, execution: Execution) -> None:
        execution.watch.add(watch.on_file(self._folder.cancellation))
        execution.watch.add(self._console.trouble)
        if self._order.lease:
            execution.watch.add_every(0.5, Lease(self._folder, self._order.lease, execution.watch.clock).check)

    def after_command(self, execution: Execution, verdict: Verdict) -> Verdict:
        if verdict.source == "command" and not self._order.is_shell:
            execution.await_stragglers(_LAST_WORDS)
            verdict = verdict if verdict.code else _with_its_jobs(verdict, execution)
        if self._box and verdict.source != "command":
            self._box.end_processes(execution.record.header.token, execution.settings.grace)
        verdict = self._console.trouble() or verdict
        # A job's processes are signalled one by one, so the command may have answered before we were told.
        # The exec above writes its verdict before it signals anybody.
        if verdict.source == "command" and (self._host.verdict() or self._host.sentinel() or execution.is_job_ending()):
            verdict = Verdict.cancelled("its job is ending")
        return self._workspace.conclude(verdict, self._folder)


def _with_its_jobs(verdict: Verdict, execution: Execution) -> Verdict:
    """Wait for the jobs that a step has submitted, which the session follows. Return a failure if one has failed."""
    root, token = execution.record.root, execution.record.header.token
    if all(submission.step != token for submission in root.submissions()):
        return verdict
    root.mark(f"passed-{token}")
    wait = Wait("the jobs that the step has submitted")
    try:
        while (answer := root.read(f"step-jobs/{token}", StepJobs)) is None:
            execution.await_news(0.25, wait.tick)
    except watch.Ended as ended:
        return ended.verdict
    return judge.of_step_with_failed_job(answer.failure) if answer.failure else verdict


def _box_of(host: Record) -> "Box | None":
    if not nfs.exists(host.path / "box.json"):
        return None
    from aicrun.node.imaging.box import Box

    return Box.of(host)


def _work_in_box(order: Order, workspace: Workspace) -> Work:
    """The container sees neither our memory nor our PATH, so the script and any changes to that come in variables."""
    front = "".join(f"{folder}:" for folder in (order.ci.path if order.ci else ()))
    ours = {"AICRUN_PATH_FRONT": front, "AICRUN_PATH": (order.env or {}).get("PATH", "")}
    command = order.command or _ANY_SHELL
    if order.script is not None:
        ours["AICRUN_SCRIPT"], command = workspace.relocated(order.script), ("sh", "-c", _SCRIPT_IN_BOX)
    os.environ.update(ours)
    return Work(("sh", "-c", _PATH_IN_BOX, "sh", *command), enters_box=True, forwarded=(*workspace.names, *ours))


def _command(order: Order, workspace: Workspace) -> tuple[str, ...]:
    if order.script is not None:  # GitHub writes secrets into a script, so it stays in memory
        return (*_BASH, programs.in_memory("step", os.fsencode(workspace.relocated(order.script))))
    if order.container:
        engine = "podman" if programs.find("podman") and not programs.find("docker") else "docker"
        terminal = ("--tty", f"--env=TERM={order.screen.kind}") if order.screen else ()
        return (engine, "exec", "--interactive", *terminal, order.container, *(order.command or _ANY_SHELL))
    shell = os.environ.get("SHELL", "")
    return order.command or ((shell,) if os.access(shell, os.X_OK) else _ANY_SHELL)
