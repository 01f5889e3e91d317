"""Running one command as if aicrun were not there: same streams, same terminal, same signals, same status."""

import contextlib
import ctypes
import errno
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

from aicrun import fs, programs, trace
from aicrun.containers.context import EngineUse
from aicrun.errors import NOT_EXECUTABLE, NOT_FOUND, AicrunError
from aicrun.records.changes import ChangeDetector
from aicrun.records.identity import Process, ancestors, environment_of
from aicrun.records.record import Record
from aicrun.records.verdict import Verdict
from aicrun.runs import watch
from aicrun.runs.watch import ENDING, Ended, Signals, Watch
from aicrun.schedulers.base import RUN_CANCELLED

# MOVED:
# Learning who else has got a signal. The kernel does not say whether it was sent to one process, a group, or all.


OWN_GROUP = 0
SAME_SENDING = 0.5  # seconds within which one sender reaches both a witness and exec


class SignalProbe:
    """An idle program in some process group. It blocks every signal, so each stays pending where /proc shows it."""

    def __init__(self, group: int, program: str = "cat") -> None:
        self._group, self._program = group, program
        self._seen = 0  # a bit for each signal
        self._since: float | None = None  # when a signal was first found that nobody has asked about
        self._start()

    def has_seen(self, number: int) -> bool:
        """Since the last time that this was asked."""
        if pending := self._pending():  # nothing clears those, so another takes its place
            self._seen |= pending
            self.dismiss()
            self._start()
        bit = 1 << number - 1
        found, self._seen, self._since = self._seen & bit, self._seen & ~bit, None
        return bool(found)

    def forget_old_signals(self) -> None:
        """Drop the signals that have not come to exec as well, or they would be mistaken for its next one."""
        if self._since is None:
            self._since = time.monotonic() if self._seen or self._pending() else None
        elif time.monotonic() - self._since > SAME_SENDING:
            self._seen, self._since = 0, None
            self.dismiss()
            self._start()

    def dismiss(self) -> None:
        os.close(self._lifeline)
        if self._process:
            programs.called.discard(self._process.pid)
            if self._process.alive():
                self._process.signal(signal.SIGKILL)
                os.waitpid(self._process.pid, 0)

    def _start(self) -> None:
        self._process = None
        reader, self._lifeline = os.pipe()
        streams = [(os.POSIX_SPAWN_DUP2, reader, stream) for stream in (0, 1, 2)]
        with trace.ignoring(OSError):  # then it sees nothing
            argv, blocked = [self._program], signal.valid_signals()
            path = programs.find(self._program, os.defpath) or self._program
            pid = os.posix_spawn(path, argv, {}, file_actions=streams, setpgroup=self._group, setsigmask=blocked)
            programs.called.add(pid)
            self._process = Process.of(pid)
        os.close(reader)

    def _pending(self) -> int:
        with trace.ignoring(OSError):
            if self._process and self._process.alive():
                found = re.search(rb"ShdPnd:\s*(\w+)", fs.read(f"/proc/{self._process.pid}/status"))
                return int(found[1], 16) if found else 0
        return 0


class SignalProbeStarter:
    """Puts a witness into the command's group before the command starts, or an early Ctrl-C would go unseen.

    It works from a thread, since Popen returns only once the command has started.
    """

    def __init__(self) -> None:
        self._witness: SignalProbe | None = None
        (self._asked, self._ask), (self._answered, self._answer) = os.pipe(), os.pipe()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def await_witness(self) -> None:
        """In the command's process, which leads its group by now."""
        os.close(self._answer)  # so that our parent's death ends the wait
        os.write(self._ask, b"%d" % os.getpid())
        os.read(self._answered, 1)

    def finish(self) -> SignalProbe | None:
        os.close(self._ask)
        self._thread.join()
        for descriptor in (self._asked, self._answered, self._answer):
            os.close(descriptor)
        return self._witness

    def _serve(self) -> None:
        while group := os.read(self._asked, 16):
            if self._witness:  # the first try has failed
                self._witness.dismiss()
            self._witness = SignalProbe(int(group))
            os.write(self._answer, b".")


# MOVED:
# Telling whether the signal that ends an exec came from its own job, as from `timeout` or `kill $!`.


_JOB_VARIABLES = ("SLURM_JOB_ID", "SPUR_JOB_ID")


class Senders:
    """Receives INT, TERM and HUP in a thread, since only sigwaitinfo names the sender, and hands them to `signals`.

    That takes every thread blocking them, so this is made before any other thread is.
    """

    def __init__(self, signals: Signals) -> None:
        self._signals = signals
        self.has_outsider = False  # one of the signals is proven to have come from outside the job
        caught = {number for number in ENDING if signal.getsignal(number) != signal.SIG_IGN}
        self._numbers = caught - signal.pthread_sigmask(signal.SIG_BLOCK, caught)
        programs.blocked.update(self._numbers)
        os.register_at_fork(after_in_child=programs.unblock)
        threading.Thread(target=self._receive, daemon=True).start()

    def _receive(self) -> None:
        while True:
            sent = signal.sigwaitinfo(self._numbers)
            self.has_outsider = self.has_outsider or _is_outsider(sent.si_pid, sent.si_uid)
            self._signals.deliver(sent.si_signo)


def _is_outsider(pid: int, uid: int) -> bool:
    """Return whether a sender is outside this job. One of the user's own that has already exited may not be."""
    if pid == 0:  # it is the kernel, or outside our PID namespace
        return True
    is_user = uid == os.getuid()
    try:
        session = os.getsid(pid)  # a sender may be about to exit, so this one quick call comes first
    except OSError:
        return not is_user
    if is_user and session == os.getsid(0):
        return False
    job = {(name, os.environ[name]) for name in _JOB_VARIABLES if name in os.environ}
    related = (pid, session, *(process.pid for process in ancestors(pid)))
    return all(job.isdisjoint(environment_of(one).items()) for one in related)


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
        self._beside_us: SignalProbe | None = None
        self._beside_command: SignalProbe | None = None
        self._apart: SignalProbe | None = None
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

        starter = None if self._terminal is None else SignalProbeStarter()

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
            self._beside_us, self._apart = SignalProbe(os.getpgrp(), "wc"), SignalProbe(OWN_GROUP, "cat")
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


# MOVED:
# What signals mean to an exec, and how it tells its caller of one.
#
# A user's own exec takes INT, TERM and HUP for a cancel. One that stands in for a scheduler's script or task passes
# them
# on, since they may only be an early warning. The scheduler does the killing, and a cancel comes through the record.


class Signalling:
    """Decides which signals end the run, and which go to the command."""

    def __init__(self, command: Supervisor, record: Record, watch: Watch, *, stands_in: bool) -> None:
        self.command, self.record, self.watch, self.stands_in = command, record, watch, stands_in
        self._ending = (*ENDING, RUN_CANCELLED) if stands_in else ENDING
        watch.signals.catch(self._ending)
        watch.route_signals(self._ending)

    @contextlib.contextmanager
    def while_command_runs(self) -> Iterator[None]:
        self.watch.route_signals((RUN_CANCELLED,) if self.stands_in else ENDING, self._pass_on)
        try:
            yield
        finally:
            self.watch.route_signals(self._ending, self._pass_on)

    @property
    def has_warned(self) -> bool:
        """Then the outcome says nothing about the node."""
        return bool(self.command.passed_on & set(ENDING))

    @property
    def fatal(self) -> int | None:
        """The signal that was passed on and has ended the command."""
        return next((n for n in ENDING if n in self.command.passed_on and self.command.status in (-n, 128 + n)), None)

    def exit_status(self, verdict: Verdict, received: int | None) -> int:
        """Negative if this process is to die of a signal, as the command has. `received` has ended the run."""
        status = self.command.status or 0
        if self.stands_in:
            return status if status < 0 and verdict.code == 128 - status else verdict.code
        if self.command.got_ctrl_c:
            os.killpg(0, signal.SIGINT)  # the terminal would have sent it to the caller's group
        is_interrupted = status == -signal.SIGINT or (received == signal.SIGINT and status <= 0)
        return watch.as_shells_expect(verdict.code) if is_interrupted else verdict.code

    def _pass_on(self, number: int) -> None:
        if number in ENDING:
            self.watch.check()  # a cancel of the run also has the scheduler send one
            if number == signal.SIGTERM and self._has_unguarded_containers():
                raise Ended(Verdict.signalled(number), number)
        self.command.forward(number)

    def _has_unguarded_containers(self) -> bool:
        """Nobody would remove those after the scheduler's KILL. Rootless podman's die with the job."""
        with trace.ignoring(AicrunError, OSError):
            return any(not (use.guarded or use.engine.rootless) for use in EngineUse.all_of(self.record))
        return False
