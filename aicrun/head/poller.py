"""Asking about all the jobs of a run at once, so that the controller's load does not grow with their number."""

from aicrun.clock import Clock
from aicrun.errors import Unreachable
from aicrun.head.follower import Follower
from aicrun.schedulers.base import Overview

_REST_PER_JOB, _LONGEST_REST = 0.25, 10


class Poller:
    """It answers the routine questions of followers whose jobs still wait or run. No verdict rests on it."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._allowed_at = 0.0

    def take(self, followers: list[Follower]) -> None:
        """If any is due. Those who are still due afterwards have to ask for themselves."""
        listed = _listed(followers)
        if not any(follower.is_due for follower in listed):
            return
        if self.clock.now() >= self._allowed_at:
            self._ask(listed)
        else:
            for follower in listed:
                follower.put_off(self._allowed_at)

    def take_at_once(self, followers: list[Follower]) -> None:
        """Those whom an overview cannot serve become due."""
        listed = _listed(followers)
        for follower in set(followers) - set(listed):
            follower.hurry()
        if listed:
            self._ask(listed)
        for follower in listed:
            if follower.is_due:  # it may be ending, and must not be asked about as seldom as while it ran
                follower.hurry()

    def _ask(self, listed: list[Follower]) -> None:
        try:
            overview = Overview(listed[0].scheduler)
        except Unreachable:
            self._without_overview(listed)
        else:
            for follower in listed:
                follower.take_note(overview.of(follower.submission.job, follower.statuses.values()))
        self._allowed_at = self.clock.now() + min(len(listed) * _REST_PER_JOB, _LONGEST_REST)

    def _without_overview(self, listed: list[Follower]) -> None:
        """A site may forbid only that query. But a controller that is down must not be asked once for each job."""
        first = listed[0]
        try:
            first.scheduler.status(first.submission.job)
        except Unreachable as error:
            for follower in listed:
                follower.take_silence(error, tells=follower is first)


def _listed(followers: list[Follower]) -> list[Follower]:
    """Those whom one overview can serve. For a single job, its own question is cheaper."""
    routine = [follower for follower in followers if follower.is_routine]
    listed = [follower for follower in routine if follower.scheduler.name == routine[0].scheduler.name]
    return listed if len(listed) > 1 else []
