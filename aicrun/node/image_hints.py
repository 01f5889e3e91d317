"""Tell when one of --in-image's own choices may have made the command fail, and name the flag that undoes it.

The choices are to skip the entry point, to run as the user, and to start from an empty home. A hint needs a complaint
that the choice can cause, among the last lines of the log or in the exit code.
"""

import functools
import re
import shlex
from collections.abc import Callable, Sequence
from typing import NamedTuple

from aicrun import programs
from aicrun.containers import daemon, labels
from aicrun.errors import NOT_EXECUTABLE, NOT_FOUND
from aicrun.node.image_folders import HOME
from aicrun.node.shared_container import SharedContainer
from aicrun.probe import user_name
from aicrun.records.verdict import Finding

_LAST_LINES = 40
_SEARCH_TIMEOUT = 30
_NO_PROGRAM = (
    r"sh: (?:(?:line )?\d+: )?(?:exec: )?(?:line \d+: )?(\S+): (?:command )?not found$|(\S+): command not found"
    r"|exec (\S+) failed: No such file|[\"`](\S+)[\"`]:? (?:executable file )?not found in \$PATH"
    r"|env: (?:can't execute )?['\u2018]?([^\s'\u2019]+)['\u2019]?: No such file"
    # Where a folder on PATH is closed, a shell and an init say this of any program that they do not find.
    r"|(?:sh: (?:(?:line )?\d+: )?|exec )([\w.+-]+)(?: failed)?: Permission denied$"
)
_NO_LIBRARY = r"No module named|cannot open shared object file"
_DENIED = (
    r"(?i)permission denied(?! \(| while trying to connect)|are you root|^sudo: "
    r"|\b(chown|chgrp|chmod|PermissionError)\b.*operation not permitted"  # seccomp answers so too, to root as well
    r"|(must|needs? to|has to) be (run )?(as )?root|requires? (superuser|root) (privilege|access|permission)"
)
_PASSING_REMARK = r"\b(WARN(ING)?|INFO|DEBUG)\b|[Ww]arning:"  # as about an optional part that a program does without
_NO_FILE = r"(?i)no such file|not ?found|does not exist|can(no|')t (find|open)"
# It prints what the image keeps in root's home: the program $0, or else anything that Python or the loader may want.
_SEARCH_OF_ROOTS_HOME = """
if [ "$0" ]; then set -- "$(readlink -f "$(command -v "$0")")"
else IFS=:; set -- $PYTHONPATH $LD_LIBRARY_PATH /root/.local/lib; fi
for path; do case $path in /root/*) [ ! -e "$path" ] || echo "$path";; esac; done
"""


class Choices(NamedTuple):
    """What aicrun has chosen for a container. Those that cost a call are asked only if there is a complaint."""

    program: str  # the command's first word
    user: str  # as whom it ran; empty for root
    home: str  # the one that has replaced the image's; empty if none has
    folders: tuple[str, ...]  # of the host, where the container's root would be no better off
    skipped_entry_point: Callable[[], Sequence[str]]
    in_roots_home: Callable[[str], str]  # the path of a program there, or with none, of libraries


def choices_for(container: SharedContainer, program: str) -> Choices:
    """Return what was chosen for this container."""
    setup, engine = container.setup, container.engine
    is_root = setup.flags.as_root or (engine is not None and daemon.is_rootless(engine))
    return Choices(
        program,
        "" if is_root else user_name(),
        "" if setup.flags.as_root else HOME,
        tuple(mount.target for mount in setup.mounts),
        tuple if setup.flags.entrypoint else functools.partial(container.runtime.entry_point_of, setup.image),
        functools.partial(_search_roots_home, container),
    )


def _search_roots_home(container: SharedContainer, program: str) -> str:
    """Look into the image as root, in a container that has nothing of the job's and ends at once."""
    search = [container.setup.image, "sh", "-c", _SEARCH_OF_ROOTS_HOME, program]
    if engine := container.engine:
        options = ["--rm", "--pull=never", "--network=none", "--user=0", "--entrypoint="]
        options += ["--env=NVIDIA_VISIBLE_DEVICES=void", "--env=AMD_VISIBLE_DEVICES=none"]
        reply = engine.call("run", *options, *labels.as_options(labels.of_helper()), *search, timeout=_SEARCH_TIMEOUT)
    else:
        argv = [container.program, "exec", "--contain", "--cleanenv", *search]
        reply = programs.call(argv, timeout=_SEARCH_TIMEOUT, cwd="/")
    return reply.out.partition("\n")[0]


def find(choices: Choices, code: int, logs: Sequence[str]) -> list[Finding]:
    """Return at most one finding for a command that has failed with this code. `logs` are the ends of its streams."""
    lines = [line for log in reversed(logs) for line in log.splitlines()[::-1][:_LAST_LINES]]
    lines = ["" if re.search(_PASSING_REMARK, line) else line for line in lines]
    return _of_missing(choices, code, lines) or _of_denial(choices, code, lines) or _of_home(choices, lines)


def _of_missing(choices: Choices, code: int, lines: list[str]) -> list[Finding]:
    """Explain a missing program, module or library."""
    if complaint := next(filter(None, (re.search(f"{_NO_PROGRAM}|{_NO_LIBRARY}", line) for line in lines)), None):
        evidence, program = f"log: {complaint.string.strip()[:400]}", next(filter(None, complaint.groups()), "")
    elif code == NOT_FOUND or (code == NOT_EXECUTABLE and not lines and "/" not in choices.program):
        evidence, program = f"exit code {code}, which stands for a program that cannot be started", choices.program
    else:
        return []
    if choices.home and (path := choices.in_roots_home(program)):
        summary = f"the image has {path} in root's home, and the command ran with another home or user."
        return [Finding("image-home", "code", summary, evidence, "Add --as-root.")]
    if words := choices.skipped_entry_point():
        summary = f"the image's entry point was not run: {shlex.join(words)[:200]}"
        advice = "If it sets up the environment, add --entrypoint to run the command through it."
        return [Finding("image-entry-point", "code", summary, evidence, advice)]
    return []


def _of_denial(choices: Choices, code: int, lines: list[str]) -> list[Finding]:
    """Explain a want of rights, unless it is about one of the user's own files."""
    complaints = [(line, f"log: {line.strip()[:400]}") for line in lines if re.search(_DENIED, line)]
    if code == NOT_EXECUTABLE and not lines:
        complaints = [(choices.program, f"exit code {code}, which stands for a program that cannot be started")]
    hosts = "|".join([r"\./", *(rf"{re.escape(folder)}(?![\w.-])" for folder in choices.folders)])
    evidence = next((said for line, said in complaints if not re.search(rf"(?<![\w./-])({hosts})", line)), "")
    if not (choices.user and evidence):
        return []
    summary = f"the command ran as {choices.user}, and the image may expect root."
    return [Finding("image-user", "code", summary, evidence, "Add --as-root.")]


def _of_home(choices: Choices, lines: list[str]) -> list[Finding]:
    """Explain a file that is missing from the home."""
    line = next((line for line in lines if f"{choices.home}/" in line and re.search(_NO_FILE, line)), "")
    if not (choices.home and line):
        return []
    summary = f"the home in the container, {choices.home}, starts empty: it is neither yours nor the image's."
    advice = "Add --as-root for the image's own, or bring a folder of yours with --mount FOLDER:~/NAME."
    return [Finding("image-home", "code", summary, f"log: {line.strip()[:400]}", advice)]
