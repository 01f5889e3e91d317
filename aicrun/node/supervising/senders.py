"""Telling whether the signal that ends an exec came from its own job, as from `timeout` or `kill $!`."""

import os
import signal
import threading

from aicrun import programs
from aicrun.records.identity import ancestors, environment_of
from aicrun.runs.watch import ENDING, Signals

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
