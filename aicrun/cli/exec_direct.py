"""`exec` without its parser, which the commonest call does not need."""

from collections.abc import Mapping
from typing import Any

from aicrun import messages
from aicrun.ci import runner as ci
from aicrun.containers.context import settings_here
from aicrun.node.execution import Execution
from aicrun.node.work import Work


def execute(command: tuple[str, ...], flags: Mapping[str, Any], **work: Any) -> int:
    return conclude(Execution(Work(command, **work), settings_here(flags)))


def conclude(execution: Execution) -> int:
    verdict = execution.run()
    has_spoken = verdict.source == "command" or execution.signalling.fatal
    if verdict.source == "aicrun":
        messages.error(verdict.reason)
    elif verdict.code and (verdict.findings or not has_spoken):
        messages.error(*verdict.explain())
    if ci.on_runner():
        from aicrun.ci import github

        github.set_outputs(run=execution.record.key)
        github.conclude(execution.record.key, verdict)
    return execution.exit_status(verdict)
