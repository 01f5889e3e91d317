"""The role of an exec that is a job's script. Those of a rank and a step are in `ranks` and `steps`."""

from typing import TYPE_CHECKING

from aicrun.node.execution import Execution, Role
from aicrun.records.verdict import Verdict

if TYPE_CHECKING:
    from aicrun.node.steps.workspace import Workspace


class JobScript(Role):
    """Saves the CI step's files after the command, and keeps the job for `keeps_failure` seconds if that fails."""

    def __init__(self, workspace: "Workspace | None", keeps_failure: float) -> None:
        self._workspace, self._keeps_failure = workspace, keeps_failure

    def after_command(self, execution: Execution, verdict: Verdict) -> Verdict:
        if self._workspace:
            verdict = self._workspace.conclude(verdict, execution.record)
        verdict = self._agree_with_other_nodes(execution, verdict)
        return execution.stay_after_failure(verdict, self._keeps_failure) if self._keeps_failure else verdict

    def _agree_with_other_nodes(self, execution: Execution, verdict: Verdict) -> Verdict:
        """Return the verdict once the job's other nodes know it. Only a rank has any to tell."""
        return verdict
