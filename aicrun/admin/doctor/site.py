"""The site's choices that bear on a run: how its folders are mounted, what a logout ends, and what is denied."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from aicrun import fs
from aicrun.admin.doctor.report import Check
from aicrun.containers import daemon, helpers, squash
from aicrun.containers.engine import Engine
from aicrun.containers.gate import address
from aicrun.errors import AicrunError, describe
from aicrun.head import spawn
from aicrun.records import nfs
from aicrun.records.identity import this_host
from aicrun.settings import Settings

_BINDS = ("/", "/dev", "/proc", "/home", "/usr", "/sys")
_OPTIONS: dict[str, dict[str, object]] = {
    "--privileged": {"Privileged": True},
    "--cap-add": {"CapAdd": ["SYS_PTRACE"]},
    "--security-opt seccomp=unconfined": {"SecurityOpt": ["seccomp=unconfined"]},
    **{f"--{name.lower()}=host": {f"{name}Mode": "host"} for name in ("Pid", "Ipc", "Network", "Userns")},
}


def mount_options(settings: Settings) -> Iterator[Check]:
    state, trees = fs.mount_of(settings.path("state_dir")), fs.mount_of(settings.path("worktree_dir", "worktrees"))
    if "noexec" in state.options:
        detail = f"{this_host()} mounts {state.point} noexec, so shims work only on the node of their exec"
        yield Check("noexec", "warning", detail, "Set AICRUN_STATE_DIR to a shared directory that allows programs.")
    elif "noexec" in trees.options:
        detail = f"{this_host()} mounts {trees.point} noexec, so the scripts of a --repo cannot be started"
        yield Check("noexec", "warning", detail, "Set `worktree_dir` to a shared directory that allows programs.")
    if "nocto" in state.options:
        detail = f"{this_host()} mounts {state.point} nocto, so logs and cancels can be a minute late"
        yield Check("nocto", "warning", detail, "Set AICRUN_STATE_DIR to a mount without that option.")


def logouts() -> Iterator[Check]:
    if not spawn.kills_at_logout():
        return
    said = f"logind on {this_host()} has KillUserProcesses=yes"
    if spawn.lingers() and spawn.has_own_scope():
        yield Check("logouts", "ok", f"{said}, but you linger, so a run's session outlives your login")
    else:
        yield Check(
            "logouts",
            "warning",
            f"{said}. A logout ends the command of `run`. The job of `submit` goes on, unwatched until it is adopted",
            "Run `loginctl enable-linger`, and see that `systemd-run --user --scope true` works.",
        )


def authorization(engine: Engine, settings: Settings) -> Iterator[Check]:
    """Name the engine's authorization plugins, and what they deny. Only trying tells that."""
    try:
        if plugins := " and ".join(daemon.authorization_plugins(engine)):
            yield Check("authorization", "ok", f"the plugin {plugins} {_denials(engine, settings)}")
    except AicrunError as error:
        yield Check("authorization", "warning", f"could not be checked: {describe(error)}")


def _denials(engine: Engine, settings: Settings) -> str:
    if not engine.api:
        return "judges each request. What it denies cannot be asked through this client"
    if helpers.denial(engine, {}):
        return "denies even a plain container of aicrun's own image"
    paths = (*_BINDS, str(settings.path("worktree_dir", "worktrees")), address.path_of(engine.endpoint()))
    binds = ", ".join(path for path in paths if helpers.denial(engine, helpers.binding(path)))
    options = ", ".join(name for name, config in _OPTIONS.items() if helpers.denial(engine, config))
    return "denies " + ("; ".join(filter(None, (binds and f"binds of {binds}", options))) or "nothing that was tried")


def root_squash(engine: Engine, settings: Settings) -> Iterator[Check]:
    """Found by trying: only the file server knows how it treats root."""
    trees = settings.path("worktree_dir", "worktrees")
    if not (fs.mount_of(trees).may_be_remote and squash.applies_to(engine)):
        return
    try:
        trees.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".doctor-", dir=trees.resolve()) as folder:
            yield from _try_writing(engine, Path(folder))
    except (AicrunError, OSError) as error:
        yield Check("root_squash", "warning", f"could not be checked: {describe(error)}")


def _try_writing(engine: Engine, folder: Path) -> Iterator[Check]:
    folder.chmod(0o777)
    reply = helpers.run(engine, str(folder), ["touch", f"{helpers.TREE}/file"])
    if (obstacle := squash.obstacle_to(folder)) and squash.was_denied(engine, str(folder), reply):
        detail = f"{engine.kind} cannot bind a worktree: root is squashed, and {obstacle} is closed to others"
        yield Check("root_squash", "warning", detail, squash.advice(obstacle))
    elif not nfs.exists(folder / "file"):
        raise AicrunError(reply.complaint)
    elif (folder / "file").stat().st_uid:
        detail = f"in {folder.parent} a container's root is nobody, who can write only where everybody can"
        yield Check("root_squash", "warning", detail, "Start containers that write there with --user $(id -u).")
