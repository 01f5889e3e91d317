"""What a process and a job are, given that their numbers get reused."""

import functools
import os
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from aicrun import trace


class Stat(NamedTuple):
    """Some fields of /proc/PID/stat, as proc(5) names them."""

    state: str
    ppid: int
    flags: int
    starttime: int
    env_start: int


class Process(NamedTuple):
    """A process, with enough to tell it from every other that has had its pid, on any host."""

    host: str
    boot: str
    namespace: str
    pid: int
    started: int  # clock ticks since boot, which setting the clock does not move

    @staticmethod
    def of(pid: int) -> "Process | None":
        """Return the process that has this pid now, or None if it has ended."""
        stat = stat_of(pid)
        return Process(*_here(), pid, stat.starttime) if stat and stat.state not in "ZX" else None

    @staticmethod
    def current() -> "Process":
        process = Process.of(os.getpid())
        assert process, "/proc is not mounted"
        return process

    @staticmethod
    def parse(word: str) -> "Process | None":
        """Return the process that `str` has made this word from, or None if it is malformed."""
        with trace.ignoring(ValueError):
            host, boot, namespace, pid, started = word.split("/")
            return Process(host, boot, namespace, int(pid), int(started))
        return None

    def __str__(self) -> str:
        return "/".join(map(str, self))

    def alive(self) -> bool | None:
        """Return whether it runs. None means unknown: on another host or boot, in another namespace, behind hidepid."""
        if (self.host, self.boot, self.namespace) != _here() or not 0 < self.pid < 1 << 31:
            return None
        if stat_of(self.pid):
            return Process.of(self.pid) == self
        try:
            os.kill(self.pid, 0)
        except PermissionError:
            return None
        except ProcessLookupError:
            pass
        return False

    def is_from_another_boot(self) -> bool:
        """Return whether it is from an earlier boot of this host, or else from another machine of the same name."""
        host, boot, _ = _here()
        return self.host == host and self.boot != boot

    def signal(self, number: int, *, group: bool = False) -> None:
        """Send a signal to the process or its group, but only if it is proven to be the same process."""
        if self.alive():
            trace.event("sending signal", int(number), "to group" if group else "to process", self.pid)
            with trace.ignoring(ProcessLookupError, PermissionError):  # it has just ended, or become root's
                (os.killpg if group else os.kill)(self.pid, number)


class Job(NamedTuple):
    """A scheduler's job.

    It is ours if cluster, id and user match, and so does its token, or its submit time and name.
    """

    scheduler: str
    cluster: str
    id: str
    user: str
    token: str = ""
    submitted: str = ""
    array: bool = False
    name: str = ""


def any_alive(processes: Iterable[Process]) -> bool | None:
    """Return True if any of them runs, False if all have ended, and None if that is unknown."""
    states = {process.alive() for process in processes}
    if True in states:
        return True
    return False if states == {False} else None


def ancestors(pid: int | None = None) -> Iterator[Process]:
    """Yield the ancestors of a process, by default this one, from the parent upwards."""
    pid = pid or os.getpid()
    while (stat := stat_of(pid)) and (parent := Process.of(stat.ppid)):
        yield parent
        pid = parent.pid


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def command_line_of(pid: int) -> list[str]:
    """Return a process's arguments, and none if it is gone."""
    return os.fsdecode(_read_proc(pid, "cmdline")).split("\0")[:-1]


def name_of(pid: int) -> str:
    """Return the kernel's name for a process, which has at most 15 bytes. It is empty if the process is gone."""
    return os.fsdecode(_read_proc(pid, "comm")).strip()


def environment_of(pid: int) -> dict[str, str]:
    """Return the variables that a process was started with, and none if it is gone or somebody else's."""
    try:
        with open(f"/proc/{pid}/environ", "rb") as file:
            entries = os.fsdecode(file.read()).split("\0")
    except OSError:
        return {}
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}


def uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def this_host() -> str:
    return _here()[0]


@functools.cache
def _here() -> tuple[str, str, str]:
    """Return this host's name, the id of its boot, and our PID namespace."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        return os.uname().nodename, file.read().strip(), str(os.stat("/proc/self/ns/pid").st_ino)


def stat_of(pid: int) -> Stat | None:
    """Return what the kernel says of a process, or None if it is gone or hidden."""
    fields = _read_proc(pid, "stat").rpartition(b")")[2].split()  # the name may itself hold spaces and brackets
    if not fields:
        return None
    return Stat(fields[0].decode(), int(fields[1]), int(fields[6]), int(fields[19]), int(fields[47]))


def _read_proc(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:  # the process is gone, or hidden
        return b""
