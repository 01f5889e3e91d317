"""All the jobs of a run: the main one, and those that its command submits. Together they give one verdict."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection

from aicrun import text
from aicrun.head.census import Census
from aicrun.head.follower import Follower
from aicrun.head.tally import Tally
from aicrun.records import fresh
from aicrun.records.record import Record, Submission
from aicrun.records.verdict import Verdict
from aicrun.runs import judge
from aicrun.runs.world import World


class Jobs:
    """A follower for each submission of the present attempt."""

    def __init__(self, record: Record, world: World, *, command_decides: bool = False) -> None:
        self.record, self.world, self.command_decides = record, world, command_decides
        self._failures: list[Verdict] = []
        self._by_token: dict[str, Follower] = {}
        self._replaced: Collection[str] = ()
        self._main_ended = False
        self._census = Census(world.clock)
        self._clock_offset = world.clock.now() - fresh.now(record.path)

    @property
    def followers(self) -> list[Follower]:
        return list(self._by_token.values())

    @property
    def main(self) -> Follower | None:
        return next((follower for follower in self.followers if follower.submission.is_main), None)

    @property
    def due(self) -> float:
        """When there is something to do, though the record has not changed."""
        undecided = [follower for follower in self.followers if not follower.verdict]
        return min((min(follower.due, follower.scripts.due) for follower in undecided), default=math.inf)

    @property
    def overdue_at(self) -> float:
        """When the first of those that wait will have used up its --queue-timeout."""
        limit = self.world.settings.queue_timeout or math.inf
        return min((follower.began + limit for follower in self._waiting()), default=math.inf)

    def forget(self, replaced: Collection[str]) -> None:
        """The submissions of earlier attempts, by token."""
        self._by_token, self._replaced, self._main_ended = {}, replaced, False
        self._failures = []

    def update(self) -> None:
        """Takes up the submissions that are new. A shim writes one again as it learns what identifies the job."""
        for token in self.record.submission_tokens():
            known = self._by_token.get(token)
            if token in self._replaced or (known and (known.submission.job.submitted or known.verdict)):
                continue
            submission = self.record.submission(token)
            if submission is None or submission.rejected:
                self._by_token.pop(token, None)
            elif known:
                known.submission = submission
            else:
                self._by_token[token] = Follower(self.record, submission, self.world, self._began(submission))

    def look_at_scripts(self, followers: list[Follower]) -> None:
        by_submission = defaultdict(list)
        for script in self.record.scripts():
            by_submission[script.header.parent].append(script)
        for follower in followers:
            follower.look_at(by_submission[follower.submission.job.token])

    def advance(self) -> Verdict | None:
        """The run's verdict, once it has one."""
        self._advance_each(self._census.take)
        main = self.main
        if main is None or main.verdict is None:
            return None
        if not self._main_ended:
            self._main_ended = True
            self._catch_up()
        if main.verdict.code:
            return main.verdict if self.command_decides else self._blame(main.verdict)
        failures = self._tally().failures()
        if failures is None:
            return None
        self._failures = failures
        self._tally().tell_of_excused()
        return main.verdict if self.command_decides else judge.fold([main.verdict, *failures])

    def other_failures(self, verdict: Verdict) -> list[Verdict]:
        """Those that have not decided the run, once it is over."""
        if not self._main_ended:
            return []
        passed = bool(self.main and self.main.verdict and not self.main.verdict.code)
        found = self._tally().seen_by_script(command_passed=passed)
        if passed and not verdict.code:
            return found + self._failures
        if passed:  # a job that never ran is no news beside the failure that is to blame
            found += [failure for failure in self._failures if failure.node]
        else:
            ended = (follower.verdict for follower in self._others if follower.finished and follower.verdict)
            found += [judge.of_submitted(one) for one in ended if one.code and one.source != "cancel" and one.node]
        return [one for one in dict.fromkeys(found) if (one.job, one.source) != (verdict.job, verdict.source)]

    def out_of_time(self) -> Verdict | None:
        main = self.main
        return main.out_of_time() if main and main.submission.via == "submit" else None

    def overdue(self) -> Verdict | None:
        """For a job that has waited beyond --queue-timeout."""
        limit = self.world.settings.queue_timeout
        if not limit:
            return None
        for follower in self._waiting():
            if self.world.clock.now() - follower.began >= limit:
                follower.refresh()
                if reason := follower.waiting_for():
                    waited = f"the job waited {text.duration(limit)}, its --queue-timeout"
                    return Verdict.timed_out(f"{waited} (reason: {reason})")
        return None

    def _waiting(self) -> list[Follower]:
        return [follower for follower in self.followers if not follower.verdict and follower.waiting_for()]

    def placed(self, verdict: Verdict) -> Verdict:
        """Say where it ran and where the log is, also for a run that was cut short."""
        main = self.main
        if main is None:
            return verdict
        if main.submission.via == "run" and verdict.job == main.job_id:
            verdict = verdict._replace(job="", state="")  # the command's local job is a detail
        elif main.submission.via == "submit" and not verdict.job:
            main.refresh()
            seen = main.judged() if main.statuses else verdict
            where = {name: getattr(seen, name) for name in ("job", "state", "node", "gpus", "log", "command_code")}
            verdict = verdict._replace(**where)
        return verdict

    def _began(self, submission: Submission) -> float:
        """On our own clock, though an earlier session on another host may have submitted it."""
        now = self.world.clock.now()
        return min(submission.filed + self._clock_offset, now) if submission.filed else now

    def _advance_each(self, take_census: Callable[[list[Follower]], None]) -> None:
        self.update()
        undecided = [follower for follower in self.followers if not follower.verdict]
        self.look_at_scripts(undecided)
        take_census(undecided)
        for follower in undecided:
            if not follower.verdict:
                follower.advance()

    def _catch_up(self) -> None:
        """With what the command did in its last moment, such as to submit one more job."""
        with fresh.tick(by_writing=True):
            self._advance_each(self._census.take_at_once)

    @property
    def _others(self) -> list[Follower]:
        return [follower for follower in self.followers if not follower.submission.is_main]

    def _tally(self) -> Tally:
        return Tally(self.record, self._others)

    def _blame(self, verdict: Verdict) -> Verdict:
        """A failed command may only have passed on the failure of a job or task."""
        if verdict.source != "command":
            return verdict
        failures = [follower.verdict for follower in self._others if follower.verdict and follower.verdict.code]
        for task in self.record.tasks():
            own = task.verdict()
            if own and own.source == "health" and task.header.token not in self._replaced:
                failures.append(own)
        return judge.passed_on(verdict, failures) or verdict
