"""What travels from the runner with a command: the variables of --env, and the CI step's context, there and back."""

import fnmatch
import json
import os
from collections.abc import Sequence

from aicrun import secrets
from aicrun.ci import context
from aicrun.client.viewer import Viewer, counting_losses
from aicrun.errors import UsageError
from aicrun.records.verdict import Verdict

_LOST = "what the command has written to the CI step's files was removed before this client could fetch it."


def values(names: Sequence[str]) -> dict[str, str]:
    """Each may be a pattern such as 'PREFIX_*', which need not match anything."""
    found: dict[str, str] = {}
    for name in names:
        if "=" in name:
            raise UsageError("--env takes a name, so that the value stays out of argument lists. Export it first.")
        if name.startswith("*"):
            raise UsageError(f"--env {name}: begin with a prefix, or PATH and the runner's own secrets could travel.")
        if "*" in name:
            found |= {known: value for known, value in os.environ.items() if fnmatch.fnmatchcase(known, name)}
        elif (value := secrets.variable(name)) is None:
            raise UsageError(f"--env {name}: there is no such variable here.")
        else:
            found[name] = value
    secrets.hide(found.values())
    return found


def mirror_folders(view: Viewer) -> bool:
    """Returns whether the runner has any use for the worktree's folders."""
    workspace = os.environ.get("GITHUB_WORKSPACE", "")
    if is_wanted := os.path.isdir(workspace):
        view.handlers["folders"] = lambda data: context.mirror(json.loads(data), workspace)
    return is_wanted


class StepFiles:
    """Takes the CI step's context along, and brings back what the command has written to the step's files."""

    def __init__(self, view: Viewer) -> None:
        self.context, self.variables = context.describe(), context.variables()
        self._view = view
        self._written: dict[str, dict[str, str] | None] = {}  # by their writer; None if they were gone
        self._returns: list[context.Handback] = []
        view.handlers["written"] = self._receive

    def _receive(self, data: bytes) -> None:
        """Keep a command's files, and tell the head node to remove them. After a reconnect they may be gone there."""
        writer, written = json.loads(data)
        self._written[writer] = written or self._written.get(writer)
        self._view.feed("received", writer.encode())

    def checked(self, verdict: Verdict) -> Verdict:
        """Fail a step whose files are lost, or that has garbled GITHUB_ENV, as the runner would."""
        if not all(self._written.values()):
            verdict = counting_losses(verdict, [_LOST])
        for written in filter(None, self._written.values()):
            try:
                self._returns.append(context.Handback(written))
            except UsageError as error:
                verdict = verdict if verdict.code else Verdict.of_error(error)
        return verdict

    def deliver(self) -> None:
        """After `checked`."""
        for returned in self._returns:
            returned.deliver()
