"""The verbs by which aicrun calls itself. They are no part of the public interface."""

import os
from pathlib import Path

from aicrun import programs
from aicrun.errors import UsageError


def dispatch(verb: str, *arguments: str) -> int:
    if verb == "_shim":
        from aicrun.node.shimmed import shim_calls

        return shim_calls.serve(*arguments)
    if verb == "_job":
        from aicrun.node import job_script

        return job_script.serve(*arguments)
    if verb in ("_task", "_exec"):
        return _task(*arguments) if verb == "_task" else _exec(*arguments)
    if verb == "_granted":
        from aicrun.node.shimmed import grants

        grants.serve(*arguments)
    if verb == "_session":
        from aicrun.head import session

        return session.serve(*arguments)
    if verb == "_agent":
        from aicrun.remote import agent

        agent.serve()
    if verb == "_library":
        from aicrun.gpus import libraries

        return libraries.serve(*arguments)
    if verb == "_pyslurm":
        from aicrun.schedulers.slurm import library

        return library.serve(*arguments)
    if verb == "_doctor":
        from aicrun.admin.doctor import patient

        return patient.serve(*arguments)
    if verb == "_trial":
        from aicrun.admin.doctor import trial

        return trial.serve_exec().code
    raise UsageError(f"no such command: {verb}")


def _exec(*command: str) -> int:
    """A container command that a shim has met outside its exec's node or step."""
    from aicrun.cli import exec_direct

    return exec_direct.execute(command, {}, keep_job=True)


def _task(parent: str, job_name: str, *command: str) -> int:
    """A task of an srun that a shim has seen. The shim's name for the step has taken the place of `job_name`."""
    from aicrun.cli import exec_direct
    from aicrun.containers.context import Context
    from aicrun.node.execution import Execution
    from aicrun.node.work import Work
    from aicrun.records.record import Record
    from aicrun.settings import load

    if job_name:
        os.environ["SLURM_JOB_NAME"] = job_name
    if not programs.find(command[0]) and os.path.isfile(command[0]):  # Slurm also looks in the task's directory
        command = (os.path.abspath(command[0]), *command[1:])
    record = Record(Path(parent))
    context = record.read("context", Context)  # None on a node that does not share the state directory
    settings = context.settings.handed_down() if context else load()
    return exec_direct.conclude(
        Execution(Work(command, keep_job=True, role="task", stands_in=True), settings, record if context else None)
    )
