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
    """The installed shims of one exec. `entry` is what goes on PATH.

    They are in the state directory, where they also serve the other nodes that PATH travels to. Where that cannot hold
    programs, they are on this node's own disk. Their folder is named by its content, so execs share it.
    """

    def __init__(self, state: Path, names: Sequence[str]) -> None:
        self._scripts = _scripts(names)
        self._handle: int | None = None  # On the node's own disk, PATH reaches the folder through this.
        self._is_lost = False
        name, troubles = programs.SHIM_FOLDER_PREFIX + text.long_digest(repr(self._scripts)), list[str]()
        for home in (state / FOLDER, *scratch.homes(_LOCAL_PLACES)):
            self._folder, self._is_local = home / name, home != state / FOLDER
            with collected(troubles):
                self.entry = self._install()
                return
        raise Refusal(
            "the command was not started: there is no place for the shims that fence its containers and jobs.",
            *troubles,
            "Set AICRUN_STATE_DIR to a directory that allows programs.",
        )

    def mend(self) -> None:
        """Install the shims again if any is damaged, gone or old enough for a purge, and warn if any could not run.

        This is called often, so it reads no sound file. An NFS client answers the rest from its cache.
        """
        if all(_looks_sound(self._folder / name, script) for name, script in self._scripts.items()):
            self._is_lost = False
            return
        if not (self._is_lost or all(os.access(self._folder / name, os.X_OK) for name in self._scripts)):
            self._is_lost = True
            messages.warn("the shims were deleted or out of reach. What the command started meanwhile passed them by.")
        self._install()

    def _install(self) -> str:
        """Write the shims that are not whole, prove that they can run, and return the entry for PATH."""
        folder = self._folder
        if self._is_local:
            scratch.claim(folder.parent)
        elif re.search(r"""[:$`"\\\n]""", str(folder)):
            raise Refusal(f"{folder.parent}: PATH or BASH_ENV cannot hold such a name")
        for name, script in self._scripts.items():
            if not _is_whole(folder / name, script):
                fs.publish_with_folder(folder / name, script, 0o755)
        if (status := folder.stat()).st_uid != os.getuid():
            raise Refusal(f"{folder} is another user's")
        installation.touch_if_old(folder, status)
        if not os.access(folder / "aicrun", os.X_OK):
            raise Refusal(f"{folder.parent} is mounted noexec")
        return self._entry_by_handle() if self._is_local else str(folder)

    def _entry_by_handle(self) -> str:
        """Return a path through /proc, since anybody could take the folder's name on another node."""
        opened = os.open(self._folder.parent, os.O_RDONLY | os.O_DIRECTORY)
        if self._handle is None:
            self._handle = opened
        else:  # The folder may be a new one, and the command's PATH names the old number.
            os.dup2(opened, self._handle, inheritable=False)
            os.close(opened)
        return f"/proc/{os.getpid()}/fd/{self._handle}/{self._folder.name}"


def names_for(scheduler: str, *, in_our_job: bool) -> tuple[str, ...]:
    """Return the names of the programs that get a shim under this scheduler."""
    anywhere = (*CONTAINER_PROGRAMS, SUDO)
    if scheduler == "slurm":
        acting = tuple(name for name in SCHEDULER_PROGRAMS if name != "spur")
        return anywhere + acting + (QUERYING_PROGRAMS if in_our_job else ())
    return anywhere + (SCHEDULER_PROGRAMS if scheduler == "spur" else ())


def users_bash_env() -> str | None:
    """Return what BASH_ENV was before any exec."""
    named = os.environ.get("BASH_ENV")
    if named and os.path.basename(os.path.dirname(named)).startswith(programs.SHIM_FOLDER_PREFIX):
        with trace.ignoring(OSError, ValueError, IndexError):
            return shlex.split(os.fsdecode(fs.read(named)))[3] or None
    return named


def is_ours(folder: Path) -> bool:
    """Return whether this is a folder of shims, by its name and all that it holds. A purge may have emptied it."""
    names = os.listdir(folder)
    scripts = [name for name in names if name != BASH_ENV]
    is_named = folder.name.startswith(programs.SHIM_FOLDER_PREFIX)
    return is_named and all(b"from aicrun.__main__ import main" in fs.read(folder / name) for name in scripts)


def _scripts(names: Sequence[str]) -> dict[str, bytes]:
    """Return each shim's text. Only programs that exist get one, so that `command -v podman` tells the truth."""
    scripts = {"aicrun": programs.launcher_script(programs.myself()), BASH_ENV: _bash_env(users_bash_env() or "")}
    for name in names:
        if real := programs.find(name):
            shortcut = _SHORTCUT.format(needed=_NEEDED[name], real=real) if name in _NEEDED else ""
            scripts[name] = programs.launcher_script(programs.myself("_shim", real), shortcut=shortcut)
    return scripts


def _bash_env(earlier: str) -> bytes:
    """Return the script for BASH_ENV, which also reads the user's own.

    bash expands that variable's value as if it stood in double quotes, and then a leading tilde.
    """
    expanding = re.sub("^~/", "$HOME/", earlier).replace('"', '\\"')
    return os.fsencode(_LOGIN.format(quoted=shlex.quote(earlier), earlier=expanding))


def _is_whole(path: Path, script: bytes) -> bool:
    """Return whether the file is this script, and if so, touch it against a purge."""
    with trace.ignoring(OSError):
        status = path.lstat()
        if status.st_mode == _MODE and fs.read(path) == script:
            installation.touch_if_old(path, status)
            return True
    return False


def _looks_sound(path: Path, script: bytes) -> bool:
    """Return whether the file has the script's mode and size, and is too young for a purge."""
    with trace.ignoring(OSError):
        status = path.lstat()
        return status.st_mode == _MODE and status.st_size == len(script) and installation.is_young(status)
    return False
