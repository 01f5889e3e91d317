"""The session: a process of its own on the head node that sees one `submit` or `run` through.

Whoever typed the command only reads the record. So each can die and be noticed by the other: a
session cancels the run when its client goes, and a client starts a new session that adopts the run.
"""

import contextlib
import json
import os
import traceback
from pathlib import Path

from aicrun import messages, text
from aicrun.health import incidents
from aicrun.health.history import Outcome
from aicrun.probe import user_name
from aicrun.records import files, fresh
from aicrun.records.record import Record
from aicrun.records.store import Store
from aicrun.records.verdict import Verdict
from aicrun.runs import collect, teardown, watch, worktree
from aicrun.runs.narrator import Narrator
from aicrun.runs.plan import Plan
from aicrun.runs.roster import Roster
from aicrun.runs.submitter import NowhereElse, Submitter
from aicrun.schedulers import hostlist

RESUBMISSIONS = 2
_TICK = 0.1


class Session:
    def __init__(self, record: Record, plan: Plan, *, may_start: bool) -> None:
        self.record, self.plan, self.settings, self.may_start = record, plan, plan.settings, may_start
        self.roster = Roster(record, self.settings)
        self.narrator = Narrator(record)
        self.watch = watch.Watch(watch.sentinel(record), self.roster.overdue)
        if plan.client:
            self.watch.checks.append(watch.death_of([plan.client], "the aicrun that started this run was killed"))
        if plan.lease:
            self.watch.checks.append(watch.lease(record, plan.lease))
        if plan.kind == "run":
            limit = text.duration(self.settings.timeout)
            self.watch.checks.append(watch.deadline(self.settings.timeout, f"the run took {limit}, its --timeout"))

    def run(self) -> None:
        try:
            verdict = self.record.verdict() or self._conduct()
        except watch.Ended as ended:
            verdict = ended.verdict
        except Exception as error:  # whatever went wrong, the jobs must not stay
            traceback.print_exc()
            verdict = Verdict.of_error(error)
            if self.roster.followers and isinstance(error, OSError):
                verdict = Verdict.infrastructure("aicrun", f"the state directory failed: {verdict.reason}")
        self._conclude(verdict)

    def _conduct(self) -> Verdict:
        self.watch.check()
        self.roster.update()
        if not self.roster.main:
            if not self.may_start:
                return Verdict.infrastructure("aicrun", "the run's session died before it had submitted anything")
            self._submit(fresh_tree=True)
        resubmitted, retried, failed_on = 0, 0, list[str]()
        while True:
            verdict = self._follow()
            self._remember(verdict)
            failed_on += [verdict.node] * bool(verdict.node and verdict.findings)
            if self._may_move(verdict) and resubmitted < RESUBMISSIONS:
                resubmitted += 1
                with contextlib.suppress(NowhereElse):
                    self._again(verdict, "trying another node", fresh_tree=False, must_avoid=failed_on)
                    continue
            if not (self.may_start and verdict.retry and retried < self.settings.retries):
                return verdict
            retried += 1
            self._again(verdict, f"retry {retried} of {self.settings.retries}", fresh_tree=True, would_avoid=failed_on)

    def _follow(self) -> Verdict:
        while True:
            with fresh.tick():
                verdict = self.roster.advance()
                self.narrator.update(self.roster.followers)
            if verdict:
                return verdict
            self.watch.pause(_TICK)

    def _may_move(self, verdict: Verdict) -> bool:
        """Its GPUs failed their check, and no part of the command has run."""
        main = self.roster.main
        whole = main is not None and main.submission.via == "submit" and not main.submission.job.array
        return self.may_start and whole and verdict.source == "health" and verdict.command_code is None

    def _again(self, verdict: Verdict, why: str, *, fresh_tree: bool, **avoiding: list[str]) -> None:
        self.narrator.await_output(self.roster.followers)
        for follower in self.roster.followers:
            if not follower.finished:
                follower.scheduler.cancel(follower.submission.job, teardown.JOB_PATIENCE)
        self._submit(fresh_tree=fresh_tree, **avoiding)
        messages.warn(*verdict.explain(), why)

    def _submit(self, *, fresh_tree: bool, **avoiding: list[str]) -> None:
        submitter = Submitter(self.record, self.plan, self.watch, before_sending=self.roster.replace_all)
        os.chdir(self.plan.cwd)
        if self.plan.repo and fresh_tree:
            worktree.make(self.record, self.plan.repo, self.plan.ref, self.settings, self.watch.pause)
        if tree := worktree.of(self.record):
            os.chdir(tree.checkout)
            os.environ["AICRUN_WORKTREE"] = os.environ["PWD"] = str(tree.checkout)
        submitter.submit(**avoiding)

    def _remember(self, verdict: Verdict) -> None:
        """A job's exec keeps its node's history, unless the node fails under it. Of several, any may be the one."""
        finding = next((finding for finding in verdict.findings if finding.cause == "node-fail"), None)
        queued = any(follower.scheduler.queues and follower.verdict == verdict for follower in self.roster.followers)
        if finding and queued and len(hostlist.expand(verdict.node)) == 1:
            outcome = Outcome(verdict.node, "failed", self.record.key, verdict.job, self.record.run.stage, user_name())
            incidents.record(outcome._replace(gpus=verdict.gpus, finding=finding), self.settings)

    def _conclude(self, verdict: Verdict) -> None:
        record, ending = self.record, teardown.Teardown(self.record, self.settings)
        with ending.step():
            record.write("verdict", verdict)
        with ending.step():
            self.roster.update()  # a session that adopts a judged run has followed nothing yet
        followers = self.roster.followers
        finished = {follower.submission.job.token for follower in followers if follower.finished}
        why = verdict if verdict.code else Verdict.cancelled("the run is over")
        ending.cancel_jobs(why, [follower.submission for follower in followers], finished)
        ending.stop()
        teardown.sweep(Store.of(record), self.settings)  # the command may itself have been `aicrun submit`
        with ending.step():
            for follower in followers:
                follower.look_at_payloads(record.execs())
            self.narrator.await_output(followers)
            verdict = self.roster.placed(verdict)
        with ending.step():
            tree = worktree.of(record)
            if self.plan.collect and followers:
                collect.put_aside(record, tree.checkout if tree else Path(self.plan.cwd), self.plan.collect)
        os.chdir("/")
        ending.remove()
        with ending.step():
            record.write("verdict", verdict)
        ending.warn()
        ending.close()


def serve(path: str, channel: str) -> int:
    with open(int(channel), "rb") as pipe:
        message = pipe.read()
    if message:  # else another client's session won the race
        record, request = Record(Path(path)), json.loads(message)
        messages.redirect(record.log_message)
        plan = files.decode(Plan, request["plan"])
        os.environ.update(plan.env or {})
        Session(record, plan, may_start=request["may_start"]).run()
    return 0
