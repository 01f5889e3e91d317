"""A fork of the client, for what must be done when the client is no longer there.

Nothing on the cluster can see the client of a step or of an allocation. So the minder cancels if that is killed, and
once `alloc` has returned it keeps the lease, until the CI job ends.
"""

import os
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from aicrun import messages, programs, trace
from aicrun.ci import lifetime, orphans
from aicrun.client import attendance, viewer
from aicrun.errors import AicrunError
from aicrun.head.frames import Subscription
from aicrun.records.identity import Process
from aicrun.remote import operations
from aicrun.runs.watch import in_thread

_DISMISS = b"-"
_LOOK_EVERY = 0.25


class Minder:
    """Make it before any thread. `operation` is the one that cancels."""

    def __init__(self, chosen: dict[str, Any], operation: str, arguments: dict[str, Any], lease: float = 0) -> None:
        self.chosen, self.lease = chosen, lease
        self._cancel: Callable[[], object] = lambda: operations.call(operation, chosen, **arguments)
        self._attachment: viewer.Attached | None = None
        job = lifetime.job_process()  # the fork will have other ancestors
        words, self._words = os.pipe()
        if os.fork() == 0:
            self._stand_by(words, job)
        os.close(words)

    def dismiss(self) -> None:
        self._say(_DISMISS)

    def hold(self, key: str) -> None:
        self._say(key.encode())

    def _say(self, word: bytes) -> None:
        with trace.ignoring(OSError):
            os.write(self._words, word)

    def _stand_by(self, words: int, job: Process | None) -> NoReturn:
        try:
            trace.party = "minder"
            os.setsid()
            os.close(self._words)
            programs.detach_streams()
            messages.redirect(lambda level, text: None)
            tracking_id = orphans.drop_tracking_id()
            word = os.read(words, 4096)
            if word and word != _DISMISS:
                self._hold(word.decode(), lifetime.JobEnd(job), orphans.Decoy(tracking_id))
            if word != _DISMISS:
                self._cancel()
        finally:
            os._exit(0)

    def _hold(self, key: str, end: lifetime.JobEnd, decoy: orphans.Decoy) -> None:
        """Returns when the CI job is over. If the run is over first, this process exits."""
        threading.Thread(target=self._follow, args=(key,), daemon=True).start()
        renewal, due = None, 0.0
        while not (end.reached() or decoy.killed()):
            if self._attachment and time.monotonic() > due and not (renewal and renewal.is_alive()):
                renewal, due = in_thread(self._attachment.renew), time.monotonic() + (min(1, self.lease / 4) or 1)
            time.sleep(_LOOK_EVERY)

    def _follow(self, key: str) -> NoReturn:
        """As any client does, it also sees to it that the run has a session."""
        heard = time.monotonic()
        while time.monotonic() - heard < max(self.lease, attendance.CI_LEASE):
            with trace.ignoring(AicrunError, OSError):
                self._attachment = viewer.attach(Subscription(key, renews=True), self.chosen)
                for _ in self._attachment.frames():
                    heard = time.monotonic()
                break
            time.sleep(1)
        os._exit(0)
