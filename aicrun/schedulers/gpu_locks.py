"""Sharing out a plain host's GPUs, among all its users, by locks and a queue.

Each lock is a flock and an abstract socket, which nobody can delete. The command inherits both, so they last as long as
any process of the run. The file names its holder until that has cleaned up. So whoever takes over from a run that was
killed knows to look for its containers.
"""

import fcntl
import os
import re
import stat
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from aicrun import fs, messages, text, trace
from aicrun.errors import AicrunError, describe
from aicrun.gpus.model import Gpu
from aicrun.locks import HostLock
from aicrun.probe import user_name
from aicrun.waiting import Pause

_ABSENT_AFTER = 3
_TICKET_NAME = re.compile(r"waiting-[0-9]{20}-[0-9a-f]{16}")

_NAME_BYTES = 80  # the holder's token follows
_RELEASED = "nobody"
_FIRST_INHERITED_FD = 200  # scripts choose low descriptors for themselves


def default_folder() -> Path:
    """Return the locks' folder. All users must get the same one, so this goes by its mode and not by our rights."""
    with trace.ignoring(OSError):
        if os.stat("/run/lock").st_mode & stat.S_IWOTH:
            return Path("/run/lock/aicrun")
    return Path("/tmp/aicrun-locks")


class Locks:
    """One exec's locks, in the shared folder or in an `inner` one.

    `has_remains` says whether the dead exec with some token still has something running.
    """

    def __init__(self, shared: Path, inner: str, token: str, has_remains: Callable[[str], bool]) -> None:
        self._shared, self.folder, self.token, self.has_remains = shared, shared / inner, token, has_remains
        self._who = f"{user_name()} (pid {os.getpid()})"
        self._held: list[_Lock] = []

    def acquire(self, gpus: Sequence[Gpu], count: int, pause: Pause, *, may_pass: bool) -> tuple[Gpu, ...]:
        """Wait for `count` of the GPUs, lock them all at once, and return them.

        Only the first in the queue may take any, so a large request is not starved. An exec that holds GPUs already
        `may_pass` the queue, since the first in it may be waiting for those.
        """
        ticket, last_reason, has_waited = _Ticket(self.folder, self.token, self._who), "", False
        try:
            while True:
                ahead: list[str] = []
                holders: list[str] = []
                with trace.ignoring(FileNotFoundError):  # somebody is deleting the folder
                    self._make_folder()
                    ahead = [] if may_pass else ticket.ahead()
                    free, holders = ([], []) if ahead else self._find_free(gpus, count)
                    if len(free) == count and self._take(free):
                        return tuple(free)
                reason = f"behind {', '.join(ahead)}" if ahead else f"now held by {', '.join(sorted(set(holders)))}"
                if reason != last_reason and (holders or (ahead and has_waited)):  # everyone queues for an instant
                    messages.note(f"waiting for {text.count(count, 'GPU')}, {reason}")
                    last_reason = reason
                pause(0.1)
                has_waited = True
        except OSError as error:
            advice = "Set lock_dir to a folder open to all."
            raise AicrunError(f"cannot lock GPUs: {describe(error)}.", advice) from None
        finally:
            ticket.leave()

    def hand_down(self) -> None:
        """Let the command inherit the locks. This runs in its process, before it starts."""
        for lock in self._held:
            with trace.ignoring(OSError):  # the limit on descriptors may be lower, and exec still holds the lock
                for descriptor in (lock.file, lock.socket.fileno()):
                    fcntl.fcntl(descriptor, fcntl.F_DUPFD, _FIRST_INHERITED_FD)

    def release(self) -> None:
        """Free the GPUs, once nothing of the run is left. This works even if a shared daemon has inherited a lock."""
        while self._held:
            lock = self._held.pop()
            with trace.ignoring(OSError):  # the lock then goes with its last process
                lock.write_holder(_RELEASED, "")
                fcntl.flock(lock.file, fcntl.LOCK_UN)
                lock.close()

    def _make_folder(self) -> None:
        """Make the folder, open to all. Anybody may be the first to need it, or to find it deleted."""
        for folder in reversed([self.folder, *self.folder.parents]):
            if not folder.is_dir():
                with trace.ignoring(FileExistsError):
                    folder.mkdir()
                    folder.chmod(0o1777 if folder in (self.folder, self._shared) else 0o755)

    def _find_free(self, gpus: Sequence[Gpu], count: int) -> tuple[list[Gpu], list[str]]:
        """Return the first `count` free GPUs, and who holds the others. It keeps no lock, since we may be stopped."""
        free, holders = [], []
        for gpu in gpus:
            lock = _Lock(self.folder / gpu.name)
            is_free, (who, token) = lock.take(), lock.holder()
            lock.close()
            if not is_free:
                holders.append(who or "another run")
            elif token and self.has_remains(token):
                holders.append(f"a container that {who} has left")
            else:
                free.append(gpu)
            if len(free) == count:
                break
        return free, holders

    def _take(self, gpus: Sequence[Gpu]) -> bool:
        locks = [_Lock(self.folder / gpu.name) for gpu in gpus]
        if not all(lock.take() for lock in locks):
            for lock in locks:
                lock.close()
            return False
        for lock in locks:
            lock.write_holder(self._who, self.token)
        self._held = locks
        return True


class _Lock:
    """The lock on one GPU."""

    def __init__(self, path: Path) -> None:
        self.file = _open(path)
        self.socket = HostLock(f"gpu-{text.long_digest(os.path.realpath(path))}")

    def take(self) -> bool:
        """Try to take it, without waiting."""
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        # After a release, only a shared daemon that has inherited the socket can still hold it.
        return self.socket.try_acquire() or self.holder()[0] == _RELEASED

    def write_holder(self, who: str, token: str) -> None:
        os.pwrite(self.file, b"".join(part.encode()[:_NAME_BYTES].ljust(_NAME_BYTES) for part in (who, token)), 0)

    def holder(self) -> tuple[str, str]:
        """Return the name and the token that its last holder has written."""
        written = os.pread(self.file, 2 * _NAME_BYTES, 0)
        return os.fsdecode(written[:_NAME_BYTES]).strip(), os.fsdecode(written[_NAME_BYTES:]).strip()

    def close(self) -> None:
        os.close(self.file)
        self.socket.release()


class _Ticket:
    """A place in the queue: a file that is named by when the waiter came.

    A waiter that stops renewing it, as after Ctrl-Z, is passed over. If it comes back, it has its old place.
    """

    def __init__(self, folder: Path, token: str, who: str) -> None:
        self.path, self.who = folder / f"waiting-{time.time_ns():020}-{token}", who

    def ahead(self) -> list[str]:
        """Renew the ticket, and return who is before us."""
        self._renew()
        found = []
        for name in sorted(os.listdir(self.path.parent)):
            if _TICKET_NAME.fullmatch(name) and name < self.path.name:
                path = self.path.with_name(name)
                with trace.ignoring(OSError):  # that waiter has just left
                    if abs(time.time() - path.lstat().st_mtime) < _ABSENT_AFTER:
                        found.append(os.fsdecode(fs.read(path, flags=os.O_NOFOLLOW | os.O_NONBLOCK)))
                    elif path.lstat().st_uid == os.getuid():
                        path.unlink()
        return found

    def leave(self) -> None:
        with trace.ignoring(OSError):  # a ticket that stays soon counts as absent
            self.path.unlink()

    def _renew(self) -> None:
        try:
            os.utime(self.path)
        except FileNotFoundError:
            with open(self.path, "x") as file:
                os.fchmod(file.fileno(), 0o644)
                file.write(self.who)


def _open(path: Path) -> int:
    # In a sticky folder the kernel may refuse O_CREAT on a colleague's file, so create only what is missing.
    if not path.exists():
        fs.publish(path, b"", 0o666, replace=False)
    return os.open(path, os.O_RDWR | os.O_NOFOLLOW)
