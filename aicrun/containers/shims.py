"""The shims that come first on a command's PATH, so that what its scripts start passes through aicrun."""

import os
import re
import shlex
import stat
from collections.abc import Sequence
from pathlib import Path

from aicrun import fs, installation, messages, programs, text, trace
from aicrun.containers import scratch
from aicrun.containers.gate import address
from aicrun.errors import Refusal, collected
from aicrun.records.identity import Process

CONTAINER_PROGRAMS = ("docker", "podman", "docker-compose", "apptainer", "singularity")
SCHEDULER_PROGRAMS = ("sbatch", "srun", "salloc", "scancel", "spur")
SUDO = "sudo"  # it sets PATH anew, and drops the gate's variable
RUNNERS = ("sh", "bash", "make", "pytest", "xargs", "act", "tox")  # as Python may, these may start containers
SYSTEMS = ("/usr/bin/", "/usr/sbin/", "/bin/", "/sbin/")  # and so may any program that is not in one of these
QUERYING_PROGRAMS = ("scontrol", "squeue")
SPUR_VERBS = {  # with the program that each stands for
    **dict.fromkeys(("sbatch", "submit"), "sbatch"),
    **dict.fromkeys(("srun", "run"), "srun"),
    **dict.fromkeys(("salloc", "alloc"), "salloc"),
    **dict.fromkeys(("scancel", "cancel", "kill"), "scancel"),
}
FOLDER = "shims"
_SPARE = f"{programs.SHIM_FOLDER_PREFIX}spare"
_LOCAL_PLACES = ("/tmp", "/var/tmp", "/dev/shm")

_ENGINE_VERBS = "run create exec compose stop kill rm remove restart pause rename start prune buildx builder context"
_ENGINE_VERBS += " kube play pod clone restore runlabel service stack"
# For each program, which calls need aicrun. The others do not load it.
_FOR_ENGINE = f"verb in {_ENGINE_VERBS.split()} or verb[:1] == '-'"
_IMAGE_VERBS = "image build tag pull load import commit inspect history save push rmi"  # a gate sees to these itself
_FOR_IMAGES = f"verb in {_IMAGE_VERBS.split()}"
_HAS_NO_GATE = f'b"/{address.FOLDER_PREFIX}" not in env.get(b"{address.DOCKER}", b"")'
# The gate's address would overrule a context that the script has chosen, and means nothing on another node.
_GATE_IS_IN_DOUBT = """env.get(b"{0}", b"")[:7] == b"unix://" and (
    not posix.access(env[b"{0}"][7:], 0)
    or posix.access(env.get(b"DOCKER_CONFIG", env.get(b"HOME", b"") + b"/.docker") + b"/contexts", 0)
)"""
_NEEDED = {
    "docker": f"{_FOR_ENGINE} or {_FOR_IMAGES} and {_HAS_NO_GATE} or {_GATE_IS_IN_DOUBT.format(address.DOCKER)}",
    "podman": f"{_FOR_ENGINE} or {_FOR_IMAGES} or {_GATE_IS_IN_DOUBT.format(address.PODMAN)}",
    SUDO: f"""any(
    word.rpartition("/")[2] in {CONTAINER_PROGRAMS + RUNNERS} or "python" in word
    or "/" in word and not word.startswith({SYSTEMS}) and posix.access(word, posix.X_OK)
    for word in words
)""",
    "spur": f"verb in {list(SPUR_VERBS)}",
    "scontrol": "any(word.lower().startswith('job') for word in words) and 'update' not in words",
    "squeue": "any(part in ' '.join(words).lower() for part in ('%all', 'command', 'json', 'yaml'))"
    " or any(field.lstrip('.-0123456789')[:1] == 'o' for field in ' '.join(words).split('%')[1:])",
}
_SHORTCUT = """\
verb = "".join(words[1:2] if words[:1] in (["container"], ["network"], ["volume"], ["system"]) else words[:1])
if not ({needed}):
    try:
        become({real!a})
    except OSError:
        pass
"""
_MODE = stat.S_IFREG | 0o755
BASH_ENV = "bash-env"
# /etc/profile sets PATH anew for `bash -l`, which reads this file afterwards. `bash -x` must not show these lines.
_LOGIN = """\
{{ : replaces {quoted}
[ ! -r "{earlier}" ] || . "{earlier}" 2>&9 9>&-
if shopt -q login_shell; then PATH=${{BASH_SOURCE%/*}}:$PATH; fi
}} 9>&2 2>/dev/null
"""


class Shims:
    """One exec's. They are on PATH twice, so that no purge of one place lets a script reach the real programs.

    The copy in the state directory is shared, and serves other nodes too. The spare is on this node's own disk.
    """

    def __init__(self, state: Path, names: Sequence[str]) -> None:
        self._scripts = _scripts(names)
        self._shared = state / FOLDER / (programs.SHIM_FOLDER_PREFIX + text.long_digest(repr(self._scripts)))
        self._spare: Path | None = None
        self._handle: int | None = None
        self._troubles: list[str] = []

    def install(self) -> list[str]:
        """The entries for PATH, each proven to hold programs that can run."""
        entries = [str(self._shared)] if self._mend_shared() else []
        if self._make_spare():
            # Not by its name, which anybody could take on another node that PATH travels to.
            entries.append(f"/proc/{os.getpid()}/fd/{self._handle}/{_SPARE}")
        if not entries:
            raise Refusal(
                "the command was not started: there is no place for the shims that fence its containers and jobs.",
                *self._troubles,
                "Set AICRUN_STATE_DIR to a directory that allows programs.",
            )
        return entries

    def look_after_shared(self) -> None:
        """While the command runs. To read each file every time would be a fifth of an idle run's calls to NFS."""
        if not all(_looks_whole_and_young(self._shared / name, script) for name, script in self._scripts.items()):
            self._mend_shared()

    def _mend_shared(self) -> bool:
        if re.search(r"""[:$`"\\\n]""", str(self._shared)):
            self._troubles.append(f"{self._shared.parent}: PATH or BASH_ENV cannot hold such a name")
            return False
        return self._fill(self._shared)

    def mend_spare(self) -> None:
        """It is cheap, unless something has cleared the node's temporary files."""
        if self._spare is None or all(os.access(self._spare / name, os.X_OK) for name in self._scripts):
            return
        had_shared = all(os.access(self._shared / name, os.X_OK) for name in self._scripts)
        if not (self._make_spare() and had_shared):
            messages.warn("the shims were deleted while the command ran. What it started just then is not fenced.")
        self._mend_shared()

    def _make_spare(self) -> bool:
        for home in scratch.homes(_LOCAL_PLACES):
            folder = home / str(Process.current()).replace("/", "+") / _SPARE
            with collected(self._troubles):
                scratch.claim(home)
                if self._fill(folder):
                    self._point_at(folder)
                    return True
                _remove(folder)
        return False

    def _point_at(self, folder: Path) -> None:
        opened = os.open(folder.parent, os.O_RDONLY | os.O_DIRECTORY)
        if self._handle is None:
            self._handle = opened
        else:
            os.dup2(opened, self._handle, inheritable=False)
            os.close(opened)
        self._spare = folder

    def _fill(self, folder: Path) -> bool:
        with collected(self._troubles):
            for name, script in self._scripts.items():
                if not _is_whole(folder / name, script):
                    fs.publish_with_folder(folder / name, script, 0o755)
            if (status := folder.stat()).st_uid != os.getuid():
                raise Refusal(f"{folder} is another user's")
            installation.touch_if_old(folder, status)
            if not os.access(folder / "aicrun", os.X_OK):
                raise Refusal(f"{folder.parent} is mounted noexec")
            return True
        return False


def names_for(scheduler: str, *, in_our_job: bool) -> tuple[str, ...]:
    anywhere = (*CONTAINER_PROGRAMS, SUDO)
    if scheduler == "slurm":
        acting = tuple(name for name in SCHEDULER_PROGRAMS if name != "spur")
        return anywhere + acting + (QUERYING_PROGRAMS if in_our_job else ())
    return anywhere + (SCHEDULER_PROGRAMS if scheduler == "spur" else ())


def remove_spares() -> None:
    """This process's own, and those of execs that have died."""
    for home in scratch.homes(_LOCAL_PLACES):
        for name in scratch.names_in(home):
            process = Process.parse(name.replace("+", "/"))
            if process and (process == Process.current() or process.alive() is False):
                _remove(home / name / _SPARE)


def users_bash_env() -> str | None:
    """What BASH_ENV was before any exec."""
    named = os.environ.get("BASH_ENV")
    if named and os.path.basename(os.path.dirname(named)).startswith(programs.SHIM_FOLDER_PREFIX):
        with trace.ignoring(OSError, ValueError, IndexError):
            return shlex.split(os.fsdecode(fs.read(named)))[3] or None
    return named


def is_ours(folder: Path) -> bool:
    """Whether this is a folder of shims, by its name and all that it holds. A purge may have emptied it."""
    names = os.listdir(folder)
    scripts = [name for name in names if name != BASH_ENV]
    is_named = folder.name.startswith(programs.SHIM_FOLDER_PREFIX)
    return is_named and all(b"from aicrun.__main__ import main" in fs.read(folder / name) for name in scripts)


def _scripts(names: Sequence[str]) -> dict[str, bytes]:
    """Only for programs that exist, so that `command -v podman` still tells the truth."""
    scripts = {"aicrun": programs.launcher_script(programs.myself()), BASH_ENV: _bash_env(users_bash_env() or "")}
    for name in names:
        if real := programs.find(name):
            shortcut = _SHORTCUT.format(needed=_NEEDED[name], real=real) if name in _NEEDED else ""
            scripts[name] = programs.launcher_script(programs.myself("_shim", real), shortcut=shortcut)
    return scripts


def _bash_env(earlier: str) -> bytes:
    """bash expands that variable's value as if it stood in double quotes, and then a leading tilde."""
    expanding = re.sub("^~/", "$HOME/", earlier).replace('"', '\\"')
    return os.fsencode(_LOGIN.format(quoted=shlex.quote(earlier), earlier=expanding))


def _is_whole(path: Path, script: bytes) -> bool:
    with trace.ignoring(OSError):
        status = path.lstat()
        if status.st_mode == _MODE and fs.read(path) == script:
            installation.touch_if_old(path, status)
            return True
    return False


def _looks_whole_and_young(path: Path, script: bytes) -> bool:
    with trace.ignoring(OSError):
        status = path.lstat()
        return status.st_mode == _MODE and status.st_size == len(script) and installation.is_young(status)
    return False


def _remove(spare: Path) -> None:
    with trace.ignoring(OSError):
        for name in os.listdir(spare):
            (spare / name).unlink()
        spare.rmdir()
    with trace.ignoring(OSError):
        spare.parent.rmdir()
