"""Rebuild a CI step's surroundings on the node: its variables, its folders, and the files that it writes to."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from aicrun import fs, messages, secrets, trace
from aicrun.ci import context
from aicrun.ci.context import StepContext, Written
from aicrun.errors import UsageError, describe
from aicrun.records import files
from aicrun.records.record import Record
from aicrun.records.verdict import Verdict
from aicrun.worktrees import worktree

_LARGEST = 1 << 20  # as for GitHub


class Workspace:
    """A step's surroundings. On entry this process has its variables and, with a CI context, its directory."""

    def __init__(self, root: Record, ci: StepContext | None, variables: Mapping[str, str]) -> None:
        self.root, self.ci, self.variables = root, ci, variables
        self._places: dict[str, str] = {}  # the node's folders, by the runner's
        self._files: dict[str, Path] = {}

    def __enter__(self) -> "Workspace":
        secrets.hide(value for name, value in self.variables.items() if not context.is_of_ci(name))
        if self.ci is None:
            os.environ.update(self.variables)
            return self
        scratch = worktree.scratch_of(self.root)
        scratch.mkdir(exist_ok=True)
        top = self._top(self.ci, scratch)
        self._places = {self.ci.workspace: top, self.ci.scratch: str(scratch)}
        os.environ.update({name: self._places.get(v or "/") or self.relocated(v) for name, v in self.variables.items()})
        os.environ["PATH"] = ":".join([*self.ci.path, os.environ.get("PATH", os.defpath)])
        for name in self.ci.files:
            self._make(name, scratch, "")
        if self.ci.event is not None:
            self._make(context.EVENT, scratch, self.ci.event)
        worktree.enter(Path(top, self.ci.directory))
        return self

    def __exit__(self, *_: object) -> None:
        for path in self._files.values():
            with trace.ignoring(OSError):  # the teardown removes their folder
                path.unlink()

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the variables that it has set, for a container to take along. A container's PATH is its own."""
        return tuple(name for name in (*self.variables, *self._files) if name != "PATH")

    def relocated(self, text: str) -> str:
        """Return the text with the node's paths where GitHub has filled in its own workspace and temporary folder."""
        # Where the node's folder lies within the runner's, a path could mean either.
        known = [theirs for theirs, ours in self._places.items() if theirs and not Path(ours).is_relative_to(theirs)]
        if not known:
            return text
        pattern = "|".join(map(re.escape, sorted(known, key=len, reverse=True)))
        return re.sub(
            rf"(?:(?<![\w./-])|(?<=\s-[A-Za-z])|(?<=:-)|(?<=://))(?:{pattern})(?![\w.-])",
            lambda at: self._places[at[0]],
            text,
        )

    def conclude(self, verdict: Verdict, writer: Record) -> Verdict:
        """Store the step's files for the client. Later steps count on them, so a lost one fails the command."""
        found = {}
        for name in self.ci.files if self.ci else ():
            try:
                found[name] = os.fsdecode(fs.read(self._files[name], _LARGEST, flags=os.O_NONBLOCK | os.O_NOFOLLOW))
            except FileNotFoundError:
                continue
            except OSError as error:
                lost = UsageError(f"what the command has written to {name} is lost: {describe(error)}.")
                if verdict.code or name == "GITHUB_STEP_SUMMARY":
                    messages.warn(str(lost))
                else:
                    verdict = Verdict.of_error(lost)
        try:
            if any(found.values()):
                writer.write_secret("written", Written(found))
                writer.mark("written")
        except OSError as error:
            return verdict if verdict.code else Verdict.of_error(error)
        return verdict

    def _top(self, ci: StepContext, scratch: Path) -> str:
        """Return the folder that stands for the runner's workspace.

        It is never just the job's directory. That may be the home directory, and workflows empty their workspace.
        """
        if tree := worktree.of(self.root):
            top = tree.checkout
        elif not ci.workspace:
            return os.getcwd()
        elif Path.cwd().is_relative_to(os.path.realpath(ci.workspace)):  # the runner is the head node
            return ci.workspace
        else:
            top = scratch / "workspace"
        top.mkdir(exist_ok=True)
        return str(top)

    def _make(self, name: str, scratch: Path, content: str) -> None:
        path = self._files[name] = scratch / f"{name.lower()}-{files.new_token()}"
        path.write_bytes(os.fsencode(content))
        os.environ[name] = str(path)
