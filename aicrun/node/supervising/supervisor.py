"""Running one command as if aicrun were not there: same streams, same terminal, same signals, same status."""

import ctypes
import errno
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from aicrun import trace
from aicrun.errors import NOT_EXECUTABLE, NOT_FOUND, AicrunError
from aicrun.node.supervising.witness import OWN_GROUP, Witness, WitnessStarter
from aicrun.records.changes import ChangeDetector
from aicrun.records.identity import Process
from aicrun.records.record import Record
from aicrun.runs.watch import Watch

_PR_SET_CHILD_SUBREAPER = 36
_FORWARDED = (
    *(signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGWINCH, signal.SIGXCPU, signal.SIGURG),
    *(signal.SIGTSTP, signal.SIGCONT, signal.SIGPWR, signal.SIGABRT, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1)),
)
_OF_TERMINALS = (signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH, signal.SIGQUIT)  # they go to whole groups
_SENDERS_LAG = 0.03  # one who signals every process goes through them one by one


class CannotStart(AicrunError):
    def __init__(self, program: str, error: OSError) -> None:
        missing = error.errno == errno.ENOENT
        super().__init__(f"{program}: {'command not found' if missing else error.strerror}")
        self.exit_code = NOT_FOUND if missing else NOT_EXECUTABLE


class Bystander(Protocol):
    """A process that is neither in exec's group nor in the command's."""

    def has_seen(self, number: int) -> bool: ...


def adopt_orphans() -> None:
    """From now on a daemon that the command starts stays our descendant, whatever it does to get away."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


class Supervisor:
    """The command gets a process group of its own, so that it can be signalled without us."""

    def __init__(self, record: Record, watch: Watch) -> None:
        self.record, self.watch = record, watch
        self.started = False
        self.status: int | None = None  # negative for a signal
        self.heard: set[int] = set()  # the signals
        self.passed_on: set[int] = set()  # those of them that came while it ran
        self.got_ctrl_c = False  # from the terminal, so that the calling shell has missed it
        self._terminal: int | None = None
        with trace.ignoring(OSError):
            self._terminal = os.open("/dev/tty", os.O_RDWR)
        # In a pipeline a pager may need the terminal too. There the command gets it only when it asks.
        self._in_front = os.isatty(0) and os.isatty(1)
        self._beside_us: Witness | None = None
        self._beside_command: Witness | None = None
        self._apart: Witness | None = None
        self._bystander: Bystander | None = None

    def start(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        outputs: Sequence[int | None],
        prepare: Callable[[], None],
        bystander: Bystander | None,
    ) -> None:
        """Start the command, and call `prepare` in its process.

        `bystander` is for a command that is a single process. A signal to that is the same as one to its group, so
        it needs no witnesses to tell the two apart.
        """
        takes_terminal = self._in_front and self._holder() == os.getpgrp()

        starter = None if self._terminal is None else WitnessStarter()

        def in_child() -> None:
            os.setpgid(0, 0)
            self.record.write("command", Process.current())
            prepare()
            if starter:
                starter.await_witness()
            if takes_terminal:
                self._give_terminal(os.getpid())

        def spawn(argv: Sequence[str]) -> "subprocess.Popen[bytes]":
            stdout, stderr = outputs
            # Inherited descriptors stay open: make's job server and MPI's PMI live in them.
            return subprocess.Popen(argv, env=env, stdout=stdout, stderr=stderr, close_fds=False, preexec_fn=in_child)

        self.watch.signals.catch([signal.SIGCHLD, *_FORWARDED])
        self._bystander = bystander
        if not bystander:
            # These are two programs, so that `pkill cat` does not look like a signal to every process.
            self._beside_us, self._apart = Witness(os.getpgrp(), "wc"), Witness(OWN_GROUP, "cat")
        try:
            try:
                self._child = spawn(argv)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                self._child = spawn(["/bin/sh", "-c", 'exec "$0" "$@"', *argv])  # a script with no #! line
        except (OSError, subprocess.SubprocessError) as error:
            self._beside_command = starter.finish() if starter else None
            self._dismiss_witnesses()
            if takes_terminal:
                self._give_terminal(os.getpgrp())
            if isinstance(error, OSError):
                raise CannotStart(argv[0], error) from None
            raise AicrunError(f"cannot write to {self.record.path}.") from None
        trace.event("started", argv[0], "as process", self._child.pid)
        self._beside_command = starter.finish() if starter else None
        self.started = True

    def wait(self, meanwhile: Callable[[], None], detector: ChangeDetector) -> int:
        try:
            while (status := self.reap()) is None:
                meanwhile()
                self.watch.wait_for_change(0.1, detector)
                for witness in filter(None, (self._beside_us, self._apart)):
                    witness.forget_old_signals()
            return status
        finally:
            if self._holder() == self._child.pid:
                self._give_terminal(os.getpgrp())
                self.got_ctrl_c = bool(self._beside_command and self._beside_command.has_seen(signal.SIGINT))
            self._dismiss_witnesses()

    def reap(self) -> int | None:
        """Collects orphans too, or they would stay as zombies."""
        with trace.ignoring(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status = found
                if pid == self._child.pid and os.WIFSTOPPED(status):
                    self._stopped(os.WSTOPSIG(status))
                elif pid == self._child.pid:
                    self.status = self._child.returncode = os.waitstatus_to_exitcode(status)
        return self.status

    def forward(self, number: int) -> None:
        """To those who would have got it without us: the command, or its group, unless they have got it as well."""
        self.heard.add(number)
        if number == signal.SIGCONT and self._in_front and self._holder() == os.getpgrp():
            self._give_terminal(self._child.pid)
        if number == signal.SIGCHLD or self.status is not None:
            return
        self.passed_on.add(number)
        whole_group = number in _OF_TERMINALS
        if not whole_group:
            time.sleep(_SENDERS_LAG)
            if self._bystander and self._bystander.has_seen(number):
                return
            whole_group = bool(self._beside_us and self._beside_us.has_seen(number))
            if self._apart and self._apart.has_seen(number) and whole_group:
                return
        trace.event("passing on signal", number)
        with trace.ignoring(ProcessLookupError, PermissionError):
            (os.killpg if whole_group else os.kill)(self._child.pid, number)

    def _dismiss_witnesses(self) -> None:
        for witness in filter(None, (self._beside_us, self._beside_command, self._apart)):
            witness.dismiss()
        self._beside_us = self._beside_command = self._apart = None

    def _stopped(self, number: int) -> None:
        """Mirror job control: the shell knows only our group, so that must stop when the command does."""
        if self._terminal is None or number == signal.SIGSTOP:
            return
        if number != signal.SIGTSTP:
            self._in_front = True
        if number == signal.SIGTSTP or self._holder() != os.getpgrp():
            handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            os.killpg(0, signal.SIGTSTP)
            signal.signal(signal.SIGTSTP, handler)
        self.forward(signal.SIGCONT)

    def _holder(self) -> int | None:
        with trace.ignoring(OSError):
            return None if self._terminal is None else os.tcgetpgrp(self._terminal)
        return None

    def _give_terminal(self, group: int) -> None:
        # From the background, tcsetpgrp would stop the caller with SIGTTOU.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
        with trace.ignoring(OSError):
            os.tcsetpgrp(self._terminal or 0, group)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
