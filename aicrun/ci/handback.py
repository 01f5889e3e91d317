"""Handing to GitHub's runner what a command has written to its step's files, as data that steers nothing here."""

import os
import re
from collections.abc import Iterator, Mapping

from aicrun import text
from aicrun.ci import context, github
from aicrun.errors import UsageError

# They are meant for the node. On the runner they would change which programs run, or break aicrun and ssh.
_STEERING = (
    r"PATH|HOME|SHELL|ENV|IFS|PS4|TMPDIR|BASH_ENV|BASH_FUNC_.*|BASHOPTS|SHELLOPTS|GCONV_PATH|GLIBC_TUNABLES"
    r"|(LD|XDG|SSH|SSL|OPENSSL|AICRUN|AIC|SLURM|SPUR|ACTIONS|RUNNER)_.*|GITHUB_(?!TOKEN).*|(?i:\w+_proxy)"
    r"|PYTHON[A-Z]+|PERL5\w+|RUBY(OPT|LIB)|NODE_(OPTIONS|PATH|EXTRA_CA_CERTS)|_?JAVA_(TOOL_)?OPTIONS"
    r"|STATE_aicrun|GIT_(PAGER|EDITOR|SS[HL]\w*|CONFIG\w*|\w*DIR|\w+_(PATH|COMMAND)|ASKPASS|EXTERNAL_DIFF|WORK_TREE)"
    r"|DOCKER_(HOST|CONTEXT|CONFIG)"
)


class Return:
    """`written` is by the name of each file's variable. Raises UsageError where the runner would fail the step."""

    def __init__(self, written: Mapping[str, str]) -> None:
        self.written = written
        self.later: dict[str, str] = {}
        for name, value in _assignments(written.get("GITHUB_ENV", "")):
            self.later |= _harmless(name, value)
        if added := [line for line in written.get("GITHUB_PATH", "").splitlines() if line]:
            self.later[context.HELD_FOLDERS] = ":".join(dict.fromkeys([*reversed(added), *context.folders()]))

    def deliver(self) -> None:
        for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY"):
            if content := self.written.get(name):
                github.append(name, content if content.endswith("\n") else f"{content}\n")
        github.set_variables(self.later)


def mirror(folders: list[str], workspace: str) -> None:
    """The runner will not start a step whose working-directory it lacks, so it gets the worktree's folders, empty."""
    top = os.path.realpath(workspace)
    for folder in folders:
        path = os.path.join(top, folder)
        is_inside = os.path.realpath(path) == path and path.startswith(f"{top}/")
        if is_inside and not os.path.lexists(path) and os.access(os.path.dirname(path), os.W_OK | os.X_OK):
            os.mkdir(path)


def _harmless(name: str, value: str) -> dict[str, str]:
    if not re.fullmatch(_STEERING, name):
        return {name: value}
    overridden = {context.OVERRIDDEN_PREFIX + name: text.digest(os.environ[name])} if name in os.environ else {}
    return overridden | {context.HELD_PREFIX + name: value}


def _assignments(content: str) -> Iterator[tuple[str, str]]:
    """NAME=value, or NAME<<END with the value in the lines up to END."""
    lines = iter(content.split("\n"))
    for line in filter(None, lines):
        parts = re.fullmatch(r"(.+?)(=|<<)(.*)", line)
        if not parts or parts[1].startswith(("=", "<<")):
            raise UsageError("a line in GITHUB_ENV is neither NAME=value nor NAME<<END.")
        name, sign, rest = parts.groups()
        yield name, rest if sign == "=" else _until(rest, lines, name)


def _until(end: str, lines: Iterator[str], name: str) -> str:
    value: list[str] = []
    for line in lines:
        if end and line == end:
            return "\n".join(value)
        value.append(line)
    raise UsageError(f"in GITHUB_ENV, the value of {name} lacks the line that ends it.")
