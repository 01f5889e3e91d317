"""Calling git, and the two formats of its folder that aicrun handles itself: config files and the files of objects."""

import glob
import os
import re
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from aicrun import fs, programs, secrets, trace
from aicrun.errors import AicrunError, Unreachable, UsageError
from aicrun.waiting import Pause, Wait
from aicrun.worktrees import isolation

Config = list[tuple[str, str]]  # keys with their values, in order. A key may come several times

_TIMEOUT = 4 * 3600  # for one git command
# Git exits 128 whatever has gone wrong, so only its words tell that another try may pass.
_NETWORK = re.compile(
    r"Could not resolve|timed out|[Cc]onnection (refused|reset|closed)|Failed to connect|early EOF|: 50[0-9]"
)


class Git(NamedTuple):
    """Runs git with these settings and variables. It waits through `pause`, so a cancel interrupts a fetch."""

    config: tuple[tuple[str, str], ...] = ()
    variables: Mapping[str, str] = {}
    pause: Pause = lambda seconds: None

    def with_config(self, config: Iterable[tuple[str, str]]) -> "Git":
        return self._replace(config=(*self.config, *config))

    def with_variables(self, **variables: str) -> "Git":
        return self._replace(variables={**self.variables, **variables})

    def run(self, folder: Path, *arguments: str, stdin: str = "") -> str:
        """Return git's output, and raise if it fails."""
        reply = self.call(folder, *arguments, stdin=stdin)
        if reply.code:
            complaint = secrets.without_credentials(reply.complaint)
            raise (Unreachable if _NETWORK.search(complaint) else UsageError)(f"git {arguments[0]} failed.", complaint)
        return reply.out.removesuffix("\n")

    def ask(self, folder: Path, *arguments: str) -> str:
        """Return git's output, or "" if it fails."""
        reply = self.call(folder, *arguments)
        return "" if reply.code else reply.out.removesuffix("\n")

    def call(self, folder: Path, *arguments: str, stdin: str = "") -> programs.Reply:
        trace.event("git", *arguments)
        if programs.find("git") is None:
            raise AicrunError(f"git is needed for this worktree, and is not on PATH on {os.uname().nodename}.")
        with open(fs.memory_file("stdin"), "r+b", buffering=0) as given:
            given.write(os.fsencode(stdin))
            given.seek(0)
            pipes = {"stdin": given, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            git = programs.start(["git", *arguments], cwd=folder, env=self._environment(), **pipes)
        reply = programs.finish(git, Wait(f"git {arguments[0]}", _TIMEOUT), pause=lambda: self.pause(0))
        self.pause(0)
        return reply

    def path(self, repository: Path, name: str) -> Path:
        """Return where a repository has this file of its `.git`. A linked worktree shares some with another."""
        return repository / self.run(repository, "rev-parse", "--git-path", name)

    def object_folders(self, repository: Path) -> list[Path]:
        """Return the repository's folder of objects, and those of its alternates."""
        facts = self.with_config([("core.quotePath", "false")]).run(repository, "count-objects", "--verbose")
        return [self.path(repository, "objects"), *map(Path, re.findall("(?m)^alternate: (.*)", facts))]

    def _environment(self) -> dict[str, str]:
        """Return git's variables. A trace is left off, since it would pass for a complaint and can show a token."""
        env = {name: value for name, value in isolation.environment().items() if not name.startswith("GIT_TRACE")}
        env |= {"GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C", **self.variables}
        return env | config_variables(self.config, env)


def config_variables(config: Iterable[tuple[str, str]], env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that add these settings to those which an environment gives git already."""
    added: dict[str, str] = {}
    for at, (key, value) in enumerate(config, int(env.get("GIT_CONFIG_COUNT") or 0)):
        added |= {f"GIT_CONFIG_KEY_{at}": key, f"GIT_CONFIG_VALUE_{at}": value, "GIT_CONFIG_COUNT": str(at + 1)}
    return added


def config_file(config: Config) -> bytes:
    """Return a config file that holds these settings."""
    lines, last = [], ""
    for key, value in config:
        group, _, name = key.rpartition(".")
        section, has_subsection, subsection = group.partition(".")
        if group != last:
            lines.append(f"[{section} {_quoted(subsection)}]" if has_subsection else f"[{section}]")
        lines.append(f"\t{name} = {value if re.fullmatch('[A-Za-z0-9_@+*:/.-]+', value) else _quoted(value)}")
        last = group
    return os.fsencode("\n".join([*lines, ""]))


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def object_files(objects: Path) -> Iterator[str]:
    """Yield the names of the loose objects and packs in a folder of objects. An index follows its pack, as in git."""
    yield from glob.glob("[0-9a-f][0-9a-f]/[0-9a-f]*", root_dir=objects)
    for index in glob.glob("pack/*.idx", root_dir=objects):
        parts = (index.removesuffix("idx") + ending for ending in ("pack", "promisor", "idx"))
        yield from (name for name in parts if os.path.exists(objects / name))
