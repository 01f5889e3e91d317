"""What the jobs that a run's command has submitted mean for its verdict."""

from aicrun import messages
from aicrun.head.follower import Follower
from aicrun.records.record import Record
from aicrun.records.verdict import Verdict
from aicrun.runs import excuses, judge
from aicrun.runs.excuses import Dependency


class Tally:
    """For once the command has ended, when all that it has seen or done is on file."""

    def __init__(self, record: Record, followers: list[Follower]) -> None:
        self.record, self.followers = record, followers
        self._by_id = {job_id: f for f in followers for job_id in (f.job_id, *f.statuses)}

    def failures(self) -> list[Verdict] | None:
        """Those that count, with the causes before what they have kept from running. None while any job goes on."""
        awaited = [follower for follower in self.followers if self._is_awaited(follower)]
        for follower in awaited:
            if not follower.verdict and _dependency(follower).is_blocked(self._never_ends):
                follower.give_up()
        if not all(follower.verdict for follower in awaited):
            return None
        awaited.sort(key=lambda follower: follower.can_never_run)
        return [judge.of_submitted(failure) for failure in map(self._failure, awaited) if failure]

    def seen_by_script(self, *, command_passed: bool) -> list[Verdict]:
        """The failures that srun or `sbatch --wait` has reported to the script."""
        found: list[Verdict] = []
        for follower in self.followers:
            if not self._is_awaited(follower):
                if not follower.verdict:
                    follower.refresh()
                ran = [status for status in follower.statuses.values() if status.final and status.nodes]
                # An allocation without a command ends by a cancel, and so does all else once the command has failed.
                is_cancel_news = command_passed and follower.submission.via != "salloc"
                if any(s.state != "COMPLETED" and (is_cancel_news or s.state != "CANCELLED") for s in ran):
                    follower.verdict = follower.verdict or follower.judged()
                    found += filter(None, [self._failure(follower)])
        return list(map(judge.of_submitted, found))

    def tell_of_excused(self) -> None:
        for follower in self.followers:
            if (
                self._is_awaited(follower)
                and follower.verdict
                and follower.verdict.code
                and not self._failure(follower)
            ):
                why = "it was to run only after a failure" if follower.can_never_run else "the script has cancelled it"
                messages.note(f"job {follower.job_id} does not count: {why}")

    def _is_awaited(self, follower: Follower) -> bool:
        """Not if the script has waited for it itself. What it left in the background, it has not."""
        token = follower.submission.job.token
        if self.record.marked(f"awaited-{token}"):
            return not self._has_fallback(follower)
        return follower.submission.via == "sbatch" and not self.record.marked(f"excused-{token}")

    def _has_fallback(self, follower: Follower) -> bool:
        """It was rejected in the background, as in `(sbatch BIG || sbatch SMALL) &`."""
        ours = follower.submission
        if any(status.nodes for status in follower.statuses.values()) or not self.record.marked(
            f"excused-{ours.job.token}"
        ):
            return False
        later = (other.submission for other in self.followers if other.submission.sent > ours.sent)
        return any(self.record.marked(f"awaited-{submission.job.token}") for submission in later)

    def _failure(self, follower: Follower) -> Verdict | None:
        verdict = follower.verdict
        if verdict is None or not verdict.code or self._is_untaken(follower.job_id):
            return None
        cancels = excuses.cancels_of(self.record, follower.submission.job.token)
        if not (cancels and follower.task_verdicts):
            return verdict
        others = [task for task in follower.task_verdicts if not any(cancel.explains(task) for cancel in cancels)]
        excused = len(follower.task_verdicts) - len(others) + sum(cancel.unstarted for cancel in cancels)
        expected = follower.submission.tasks - excused
        if not others and expected <= 0:
            return None
        verdict = judge.of_tasks(others, expected, follower.job_id)
        return verdict if verdict.code else None

    def _never_ends(self, job_id: str) -> bool:
        follower = self._by_id.get(job_id)
        return bool(follower and follower.verdict and follower.can_never_run and not follower.finished)

    def _has_passed(self, job_id: str) -> bool:
        follower = self._by_id.get(job_id)
        if follower and not follower.verdict:  # the script may have waited for it
            follower.refresh()
        return bool(follower and follower.statuses and all(s.state == "COMPLETED" for s in follower.statuses.values()))

    def _is_untaken(self, job_id: str, asking: tuple[str, ...] = ()) -> bool:
        follower = self._by_id.get(job_id)
        if follower is None or not follower.can_never_run or job_id in asking:
            return False
        return _dependency(follower).is_untaken_branch(
            self._has_passed, lambda other: self._is_untaken(other, (*asking, job_id))
        )


def _dependency(follower: Follower) -> Dependency:
    return Dependency.parse(follower.submission.dependency)
