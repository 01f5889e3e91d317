"""A run's attempts: the first, a move away from unfit GPUs, and each retry. The record keeps the count."""

import os
from collections.abc import Collection

from aicrun import messages, trace
from aicrun.head.jobs import Jobs
from aicrun.head.steps import holding
from aicrun.head.submitter import NowhereElse, Submitter
from aicrun.health import incidents
from aicrun.health.history import Outcome
from aicrun.probe import user_name
from aicrun.records.record import REPLACED, Attempt, Record
from aicrun.records.verdict import Verdict
from aicrun.runs import teardown
from aicrun.runs.plan import Plan
from aicrun.runs.watch import Watch
from aicrun.runs.world import World
from aicrun.schedulers import hostlist
from aicrun.worktrees import worktree

MOVES = 2


class Attempts:
    """Starts each attempt, having stopped the one before."""

    def __init__(self, record: Record, plan: Plan, world: World, jobs: Jobs, watch: Watch) -> None:
        self.record, self.plan, self.world, self.jobs, self.watch = record, plan, world, jobs, watch
        self.present = Attempt()

    def resume(self) -> Attempt:
        """Take up the attempt that is on file, with its jobs. The deadline of `run --timeout` is set here, once."""
        self.present = self.record.attempt()
        limit = self.world.settings.timeout
        if self.plan.kind == "run" and limit and not self.present.deadline:
            self.present = self.present._replace(deadline=self.record.created() + limit)
            self.record.write("attempt", self.present)
        self._leave_replaced()  # the session before may have died halfway through this
        self.jobs.update()
        return self.present

    def begin(self) -> None:
        submitter = Submitter(self.record, self.plan, self.world, self.watch)  # it refuses bad options before a clone
        self._enter_worktree(new=True)
        self.jobs.prepare()
        submitter.submit(would_avoid=self.present.failed_on)

    def allow_another(self, verdict: Verdict) -> bool:
        """Not for an allocation that has been handed out, since its steps count on what earlier ones have left."""
        return (self._may_move(verdict) or self._may_retry(verdict)) and not holding.server_of(self.record)

    def try_again(self, verdict: Verdict) -> bool:
        """False if there is no way to."""
        following = self.present
        if verdict.node and verdict.findings:
            following = following._replace(failed_on=(*following.failed_on, verdict.node))
        if self._may_move(verdict):
            with trace.ignoring(NowhereElse):
                moved = following._replace(moves=following.moves + 1)
                self._replace(moved, new_worktree=False, must_avoid=following.failed_on)
                messages.warn(*verdict.explain(), "trying another node")
                return True
        if self._may_retry(verdict):
            retried = following._replace(retries=following.retries + 1)
            self._replace(retried, new_worktree=True, would_avoid=following.failed_on)
            messages.warn(*verdict.explain(), f"retry {retried.retries} of {self.world.settings.retries}")
            return True
        return False

    def remember(self, verdict: Verdict) -> None:
        """A job's exec keeps its node's history, unless the node fails under it. Of several, any may be the one."""
        finding = next((finding for finding in verdict.findings if finding.cause == "node-fail"), None)
        queued = any(follower.scheduler.queues and follower.verdict == verdict for follower in self.jobs.followers)
        if finding and queued and len(hostlist.expand(verdict.node)) == 1:
            key, stage = self.record.key, self.record.header.stage
            outcome = Outcome(verdict.node, "failed", key, verdict.job, stage, user_name(), verdict.gpus, finding)
            incidents.record(outcome, self.world.settings)

    def _may_move(self, verdict: Verdict) -> bool:
        """Its GPUs failed their check, and no part of the command has run."""
        main = self.jobs.main
        is_one_job = main is not None and main.submission.via == "submit" and not main.submission.job.array
        return is_one_job and verdict.source == "health" and verdict.command_code is None and self.present.moves < MOVES

    def _may_retry(self, verdict: Verdict) -> bool:
        return verdict.retry and self.present.retries < self.world.settings.retries

    def _replace(
        self,
        following: Attempt,
        *,
        new_worktree: bool,
        must_avoid: Collection[str] = (),
        would_avoid: Collection[str] = (),
    ) -> None:
        self.watch.check()
        for follower in self.jobs.followers:
            if not follower.finished:
                follower.scheduler.cancel(follower.submission.job, teardown.JOB_TIMEOUT)
        self._enter_worktree(new=new_worktree)
        submitter = Submitter(self.record, self.plan, self.world, self.watch, lambda: self._retire(following))
        submitter.submit(must_avoid, would_avoid)

    def _retire(self, following: Attempt) -> None:
        """One write ends the present attempt, so a session that adopts the run never finds two."""
        tokens = [*self.record.submission_tokens(), *(task.header.token for task in self.record.tasks())]
        self.present = following._replace(replaced=tuple(tokens))
        self.record.write("attempt", self.present)
        self._leave_replaced()

    def _leave_replaced(self) -> None:
        """A node that the scheduler has given up may still run its job, and only the record reaches that."""
        replaced = self.present.replaced
        self.jobs.forget(replaced)
        if not replaced:
            return
        for one in (*self.record.scripts(), *self.record.tasks()):
            if (one.header.parent in replaced or one.header.token in replaced) and one.closing() is None:
                one.cancel(REPLACED)

    def _enter_worktree(self, *, new: bool) -> None:
        os.chdir(self.plan.cwd)
        if self.plan.sends and new:
            worktree.make_from_parcel(self.record, self.plan.source, self.world.settings, self.watch.pause)
        elif self.plan.repo and new:
            worktree.make(self.record, self.plan.repo, self.plan.ref, self.world.settings, self.watch.pause)
        elif self.plan.starts_empty and new:
            worktree.make_empty(self.record, self.plan.source, self.world.settings)
        if tree := worktree.of(self.record):
            if self.plan.collect:
                worktree.pin(tree, "run")
            for name, value in tree.variables().items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
            worktree.enter(tree.checkout / (self.plan.ci.directory if self.plan.ci else ""))
