"""What may stand before a container command: sudo, env, timeout and their like."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from aicrun import fs, options, text
from aicrun.errors import Refusal, UsageError, describe
from aicrun.options import Grammar, Option

SUDO = Grammar(
    "sudo",
    valued="C|close-from D|chdir g|group h|host p|prompt R|chroot r|role t|type T|command-timeout U|other-user u|user",
    flags="""A|askpass b|background B|bell e|edit E|preserve-env H|set-home i|login k|reset-timestamp l|list N|no-update
        n|non-interactive P|preserve-groups S|stdin s|shell""",
)
_WRAPPERS = {
    "sudo": SUDO,
    "env": Grammar("env", valued="u|unset C|chdir", flags="i|ignore-environment v|debug"),
    "timeout": Grammar("timeout", valued="k|kill-after s|signal", flags="f|foreground p|preserve-status v|verbose"),
    "nice": Grammar("nice", valued="n|adjustment", flags=""),
    "nohup": Grammar("nohup", valued="", flags=""),
    "stdbuf": Grammar("stdbuf", valued="i|input o|output e|error", flags=""),
    "time": Grammar("time", valued="f|format o|output", flags="a|append p|portability v|verbose"),
}


class Command(NamedTuple):
    """A command line, split at the program that matters."""

    before: list[str]
    program: str
    arguments: list[str]
    env: dict[str, str]  # as the program will have it
    sudo: list[str]  # to run another command as the same user
    as_root: bool
    cwd: str = ""

    @property
    def name(self) -> str:
        return os.path.basename(self.program)

    def with_arguments(self, arguments: Sequence[str]) -> list[str]:
        return [*self.before, self.program, *arguments]

    def variables(self, files: Sequence[str], given: Sequence[str]) -> dict[str, str]:
        """A container's variables. A bare name takes its value from here; `given` beats the files."""
        found: dict[str, str | None] = {}
        for file in files:
            path = os.path.join(self.cwd, file)
            try:
                if not os.path.isfile(path) and os.path.exists(path):
                    _rewindable(path)
                found |= text.assignments(text.decode_foreign(fs.read(path)))
            except OSError as error:
                raise UsageError(f"cannot read the env file {describe(error)}.") from None
        for name, assigned, value in (entry.partition("=") for entry in given):
            if name.endswith("*") and not assigned:  # podman's wildcard
                found |= {other: None for other in self.env if other.startswith(name[:-1])}
            else:
                found[name] = value if assigned else None
        values = {name: self.env.get(name) if value is None else value for name, value in found.items()}
        return {name: value for name, value in values.items() if value is not None}


def _rewindable(path: str) -> None:
    """`--env-file <(...)` is a pipe, and the engine must still find it full after we have looked."""
    match = re.fullmatch(r"/(?:dev|proc/self)/fd/([0-9]+)", path.replace("/dev/stdin", "/dev/fd/0"))
    if match:
        with open(fs.memory_file("env-file"), "wb") as copy:
            copy.write(fs.read(path))
            copy.flush()
            os.dup2(copy.fileno(), int(match[1]))
            os.lseek(copy.fileno(), 0, os.SEEK_SET)
    elif path != os.devnull:
        raise Refusal(f"the env file {path} can be read only once, and aicrun must check it for GPU masks.")


def runs_as_root(given: Sequence[Option]) -> bool:
    """Whether sudo does, with these options."""
    return options.last(given, "user") in (None, "root", "#0") and not options.has(given, "list", "edit")


def split(argv: Sequence[str], programs: Sequence[str]) -> Command | None:
    """None if the command is not one of `programs`."""
    rest, env, cwd = list(argv), dict(os.environ), ""
    sudo: list[str] = []
    as_root = os.getuid() == 0
    while rest and (name := os.path.basename(rest[0])) in _WRAPPERS:
        try:
            given, after = _WRAPPERS[name].scan(rest[1:])
        except Refusal:
            if any(os.path.basename(word) in programs for argument in rest for word in argument.split()):
                raise
            return None
        cwd = os.path.join(cwd, options.last(given, "chdir") or "")
        if name == "sudo" and options.has(given, "list", "edit"):
            return None
        if name == "sudo":
            kept = [option for option in given if option.name in ("user", "group", "preserve-env", "set-home")]
            sudo = [rest[0], "-n", *(f"--{o.name}" + (f"={o.value}" if o.value else "") for o in kept)]
            as_root = runs_as_root(given)
        elif name == "env":
            env = {} if options.has(given, "ignore-environment") else env
            unset = [option.value for option in given if option.name == "unset"]
            env = {key: value for key, value in env.items() if key not in unset}
        while name in ("env", "sudo") and after and "=" in after[0]:
            key, _, value = after.pop(0).partition("=")
            env[key] = value
        rest = after[1:] if name == "timeout" else after
    if not rest or os.path.basename(rest[0]) not in programs:
        return None
    return Command(list(argv[: len(argv) - len(rest)]), rest[0], rest[1:], env, sudo, as_root, cwd)
