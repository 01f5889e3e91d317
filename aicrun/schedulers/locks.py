"""Host-wide GPU locks. They are flocks, so they work across users and die with their last holder."""

import fcntl
import os
import stat
from collections.abc import Sequence
from pathlib import Path

from aicrun import messages, text, trace
from aicrun.errors import AicrunError, describe
from aicrun.gpus.model import Gpu
from aicrun.probe import user_name
from aicrun.schedulers.base import Pause


def default_folder() -> Path:
    """Every user must arrive at the same place, so this goes by the mode and not by our own rights."""
    with trace.ignoring(OSError):
        if os.stat("/run/lock").st_mode & stat.S_IWOTH:
            return Path("/run/lock/aicrun")
    return Path("/tmp/aicrun-locks")


def acquire(folder: Path, gpus: Sequence[Gpu], count: int, pause: Pause) -> tuple[Gpu, ...]:
    """Wait for `count` GPUs. Only the head of the queue collects, so a large request is not starved."""
    try:
        with trace.ignoring(FileExistsError):
            folder.mkdir(parents=True)
            folder.chmod(0o1777)
        held: set[Gpu] = set()
        turn, told, waited = None, "", False
        while True:
            if turn is None:
                turn = _try(folder / "queue")
            if turn is not None:
                for gpu in gpus:
                    if len(held) < count and gpu not in held and _try(folder / gpu.name) is not None:
                        held.add(gpu)
                if len(held) == count:
                    os.close(turn)
                    return tuple(gpu for gpu in gpus if gpu in held)
            in_the_way = ["queue"] if turn is None else [gpu.name for gpu in gpus if gpu not in held]
            holders = ", ".join(sorted({(folder / name).read_text(errors="replace").strip() for name in in_the_way}))
            if holders != told and (turn is not None or waited):  # the queue is taken for an instant by everyone
                relation = "behind" if turn is None else "now held by"
                messages.note(f"waiting for {text.count(count, 'GPU')}, {relation} {holders}")
                told = holders
            pause(0.1)
            waited = True
    except OSError as error:
        raise AicrunError(f"cannot lock GPUs: {describe(error)}.", "Set lock_dir to a folder open to all.") from None


def _try(path: Path) -> int | None:
    lock = _open(path)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        return None
    os.pwrite(lock, f"{user_name()} (pid {os.getpid()})".ljust(80).encode(), 0)
    return lock


def _open(path: Path) -> int:
    # In a sticky folder the kernel may refuse O_CREAT on a colleague's file, so create only what is missing.
    if not path.exists():
        draft = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
        draft.touch(exist_ok=False)
        draft.chmod(0o666)
        with trace.ignoring(FileExistsError):
            os.link(draft, path)
        draft.unlink()
    return os.open(path, os.O_RDWR | os.O_NOFOLLOW)
