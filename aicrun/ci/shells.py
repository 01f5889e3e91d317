"""Catching the shells that GitHub's runner starts for `run:` steps, so that those can go to an allocation.

The runner writes a step's script to a file, and looks its shell up with GITHUB_PATH in front. So `alloc` puts a folder
of shims there. A shell may pass those by: its path is absolute, or a later action has put its own in front. Bash and
Python are caught then too, through the start-up files that BASH_ENV and PYTHONPATH name.
"""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NoReturn

from aicrun import fs, messages, programs, trace
from aicrun.ci import github, runner
from aicrun.errors import UsageError
from aicrun.records.identity import ancestors, command_line_of, environment_of

PLACE_VARIABLE = "AICRUN_ON"
_FOLDER, _KEY, _BASH_ENV = "aicrun-shells", ".allocation", ".bash-env"
_ALWAYS = ("bash", "sh", "python", "python3")  # the node may have one that the runner lacks
_IF_INSTALLED = ("dash", "zsh", "ksh", "fish", "pwsh", "perl", "ruby")
_NAMED_SHELL = r"""(?m)^[^#\n]*?\bshell: +["']?(?:(?:\S*/)?env +(?:(?:-\S+|\w+=\S*) +)*)?([\w./+-]+)(?=.*\{0\})"""
_UNQUOTED = r"""(?:[^#\n'"]|"[^"\n]*"|'[^'\n]*')*?"""  # a line's start, up to a place outside quotes and comments
_BEFORE_COMMAND = r"""(^|[;&|({!]|"\$\(|\b(if|then|else|do|exec|time))[ \t]*(\w+=\S* +)*"""
_CALLS_AICRUN = rf"(?m)^{_UNQUOTED}{_BEFORE_COMMAND}aicrun +(alloc|step|cleanup)\b"
_IN_BASH = """\
case ${{0%/*}} in {folders}) mapfile -d '' -t words </proc/$$/cmdline; exec {serve} "${{words[@]}}" ;; esac
"""
_IN_PYTHON = """\
import os, sys
with open("/proc/self/cmdline", "rb") as file:
    words = file.read().split(b"\\0")[:-1]
if b"step" not in words and any(os.path.dirname(word) in {folders!a} for word in words):
    os.execv({serve[0]!a}, {serve!a} + words)
sys.path[:] = [path for path in sys.path if path != {here!a}]
ours = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
except ImportError:
    sys.modules["sitecustomize"] = ours
"""


def intercept(key: str) -> None:
    """Have the shells of this workflow job's later steps call `aicrun _shell`. Outside GitHub, do nothing."""
    folder = _folder()
    if not (folder and github.active()):
        return
    serve, folders = programs.myself("_shell"), _script_folders()
    named = _named_shells()
    names = {*_ALWAYS, *filter(programs.find, _IF_INSTALLED), *(name for _, name in named if "/" not in name)}
    scripts = {name: programs.launcher_script([*serve, name]) for name in names - {"aicrun", "env", ".", ".."}}
    texts = {
        _KEY: key,
        _BASH_ENV: _IN_BASH.format(folders="|".join(map(shlex.quote, folders)), serve=shlex.join(serve)),
        "sitecustomize.py": _IN_PYTHON.format(folders=list(map(os.fsencode, folders)), serve=serve, here=str(folder)),
    }
    for name, content in (scripts | {name: os.fsencode(text) for name, text in texts.items()}).items():
        fs.publish_with_folder(folder / name, content, 0o755)
    if not os.access(folder / "bash", os.X_OK):
        raise UsageError(f"{folder} cannot hold programs, so the later steps would stay on the runner.")
    own = without_hooks(os.environ)
    hooks = {"PYTHONPATH": ":".join(filter(None, (str(folder), own.get("PYTHONPATH"))))}
    github.set_variables(hooks if own.get("BASH_ENV") else hooks | {"BASH_ENV": str(folder / _BASH_ENV)})
    put_first()
    _check_paths(named)


def put_first() -> None:
    """Put the shims in front of whatever actions have added to PATH so far."""
    if (folder := _folder()) and (folder / _KEY).exists():
        github.append("GITHUB_PATH", f"{folder}\n")


def release(key: str) -> None:
    """Let the later steps run on the runner again, if this is the allocation that they would go to."""
    if (folder := _folder()) and (folder / _KEY).exists() and (folder / _KEY).read_text() == key:
        for path in filter(Path.is_file, folder.iterdir()):
            path.unlink()


def without_hooks(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables as they would be without `intercept`."""
    found = dict(env)
    for name in ("PATH", "PYTHONPATH", "BASH_ENV"):
        if _FOLDER not in env.get(name, ""):
            continue
        if rest := [entry for entry in found.pop(name).split(":") if _FOLDER not in entry.split("/")]:
            found[name] = ":".join(rest)
    return found


def for_file(file: str) -> tuple[str, ...]:
    """Return the command of `aicrun step FILE`. On GitHub it is that of a step which names no shell."""
    return ("bash", "-e", file) if github.active() else ("bash", "-eo", "pipefail", file)


def step_script(command: Sequence[str]) -> str:
    """Return the path of this step's own script if the command names it, and else "".

    Actions keep installers in the same folder. But the runner has given only the script to the step's first process.
    """
    if not (github.active() and (folders := _script_folders())):
        return ""
    pattern = rf"(?:{'|'.join(map(re.escape, folders))})/[\w.-]+(?![\w./-])"
    paths = [path for word in command for path in re.findall(pattern, word) if os.path.isfile(path)]
    if not paths:
        return ""
    file = os.environ.get("GITHUB_ENV")  # each step has its own
    step = list(takewhile(lambda process: file and environment_of(process.pid).get("GITHUB_ENV") == file, ancestors()))
    first = command_line_of(step[-1].pid) if step else command
    return next((path for path in paths if any(path in word for word in first)), "")


def stays_on_runner(script: str, *, was_caught: bool) -> bool:
    """Return whether the step with this script is to run on the runner. Say why, unless the workflow has.

    It `was_caught` if its shell is not `aicrun step` itself.
    """
    place = os.environ.get(PLACE_VARIABLE, "")
    if place not in ("", "runner", "job"):
        raise UsageError(f"{PLACE_VARIABLE} must be runner or job, not {place!r}.")
    if place:
        return place == "runner"
    action = os.environ.get("GITHUB_ACTION_PATH")
    if was_caught and action and not Path(os.path.abspath(action)).is_relative_to(runner.workspace()):
        messages.note("this step runs on the runner, as all actions of other repositories do")
        return True
    if re.search(_CALLS_AICRUN, os.fsdecode(fs.read(script))):
        messages.note("this step runs on the runner, since it calls aicrun's alloc, step or cleanup")
        return True
    return False


def run_here(command: Sequence[str]) -> NoReturn:
    """Become the program that the runner or an action has meant to start. Nothing below it is caught."""
    env = without_hooks(os.environ)
    env.pop(PLACE_VARIABLE, None)
    try:
        programs.become(command, env)
    except FileNotFoundError:
        messages.write_line(f"{command[0]}: command not found")
        programs.leave(127)


def check_checkout() -> None:
    """Refuse to run in a checkout of another commit that an earlier CI job has left in the workspace."""
    git_dir, commit, began = f"{runner.workspace()}/.git", os.environ.get("GITHUB_SHA"), runner.began()
    if commit and began and os.path.isdir(git_dir) and os.stat(git_dir).st_ctime < began and programs.find("git"):
        found = programs.call(["git", f"--git-dir={git_dir}", "rev-parse", "HEAD"]).out.strip()
        origin = programs.call(["git", f"--git-dir={git_dir}", "config", "remote.origin.url"]).out
        if found != commit and f"/{os.environ.get('GITHUB_REPOSITORY')}" in origin:
            raise UsageError(
                f"the workspace holds commit {found}, which an earlier job has left there, and not this run's.",
                "Put actions/checkout before this step. If the step needs no checkout, give it `shell: bash`.",
            )


def by_name(program: str) -> str:
    """Return the bare name of a shell that the runner has found in a folder that an action has added."""
    folder, name = os.path.split(program)
    return (
        name if folder in os.environ.get("PATH", "").split(":") and not folder.startswith(("/bin", "/usr")) else program
    )


def _folder() -> Path | None:
    scratch = os.environ.get("RUNNER_TEMP")
    return Path(os.path.abspath(scratch), _FOLDER) if scratch else None


def _script_folders() -> list[str]:
    """Return the folders in which steps' scripts may lie. Those of act are beside the event."""
    of_act = os.path.dirname(os.environ.get("GITHUB_EVENT_PATH", "")) if os.environ.get("ACT") else ""
    return [folder.rstrip("/") for folder in (os.environ.get("RUNNER_TEMP"), of_act) if folder]


def _named_shells() -> list[tuple[Path, str]]:
    """Return the programs that the repository's workflows and actions name as shells, each after its file."""
    found = set()
    for file in Path(runner.workspace(), ".github").glob("**/*.y*ml"):
        with trace.ignoring(OSError):  # GitHub could not run it either
            found |= {(file, name) for name in re.findall(_NAMED_SHELL, os.fsdecode(fs.read(file)))}
    return sorted(found)


def _check_paths(named: list[tuple[Path, str]]) -> None:
    """Refuse a shell of this workflow that no shim or hook can catch. Warn of one in a file that it may not use."""
    running = os.environ.get("GITHUB_WORKFLOW_REF", "")  # OWNER/REPO/PATH@REF
    for file, name in named:
        if "/" in name and not re.fullmatch(r"aicrun|bash|env|python[\d.]*", os.path.basename(name)):
            path = file.relative_to(runner.workspace())
            lines = (
                f"{path} names the shell {name} by its path, so those steps would run on the runner.",
                "Leave out the path, or put `aicrun step --` in front of it.",
            )
            if f"/{path}@" in running:
                raise UsageError(*lines)
            messages.warn(*lines)
