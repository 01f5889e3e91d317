"""The session: a process of its own on the head node that sees one `submit` or `run` through.

Whoever typed the command only reads the record. So each can die and be noticed by the other: a
session cancels the run when its client goes, and a client starts a new session that adopts the run.
The client may be on any login node. A session that is told to go leaves the jobs to its successor.
"""

import json
import os
import signal
import threading
import time
import traceback
from pathlib import Path

from aicrun import messages, secrets, text, trace
from aicrun.head import collect, spawn
from aicrun.head.jobs import Jobs
from aicrun.head.logs import Logs
from aicrun.head.submitter import NowhereElse, Submitter
from aicrun.health import incidents
from aicrun.health.history import Outcome
from aicrun.probe import user_name
from aicrun.records import files, fresh, heartbeat
from aicrun.records.record import Record
from aicrun.records.store import Store
from aicrun.records.verdict import Verdict
from aicrun.runs import lease, teardown, watch
from aicrun.schedulers import hostlist
from aicrun.worktrees import worktree

RESUBMISSIONS = 2
_TICK = 0.1
_CLIENT_LAG = 1


class Session:
    def __init__(self, record: Record, orders: spawn.Orders) -> None:
        plan = orders.plan
        self.record, self.plan, self.settings = record, plan, plan.settings
        self.term, self.may_start, self.nested = record.term(orders.term), orders.may_start, orders.nested
        self.jobs = Jobs(record, self.settings)
        self.logs = Logs(record)
        self.watch = watch.Watch(self._yield_to_successor, watch.sentinel(record), self.jobs.overdue)
        self.watch.catch([spawn.CANCEL])
        self.watch.on_signal = _cancel_by_signal
        if plan.client:
            self.watch.conditions.append(watch.death_of([plan.client], "the aicrun that started this run was killed"))
        if plan.lease:
            self.watch.conditions.append(lease.Lease(record, plan.lease).check)
        if plan.kind == "run":
            limit = text.duration(self.settings.timeout)
            self.watch.conditions.append(watch.deadline(self.settings.timeout, f"the run took {limit}, its --timeout"))

    def run(self) -> None:
        threading.Thread(target=self._beat, daemon=True).start()
        try:
            verdict = self.record.verdict() or self._conduct()
        except watch.Ended as ended:
            verdict = ended.verdict
            # TERM and HUP are how a logout or a shutdown ends a process, and no cancel.
            if ended.signal in spawn.DISMISSALS and not self.nested:
                if cancelled := self._cancel_meanwhile():
                    verdict = cancelled
                elif self._step_down():
                    return
        except Exception as error:  # whatever went wrong, the jobs must not stay
            traceback.print_exc()
            trace.failure(error)
            verdict = Verdict.of_error(error)
            if self.jobs.followers and isinstance(error, OSError):
                verdict = Verdict.infrastructure("aicrun", f"the state directory failed: {verdict.reason}")
        self._conclude(verdict)

    def _beat(self) -> None:
        """In a thread, since the scheduler or git may keep the main one waiting."""
        while True:
            time.sleep(heartbeat.EVERY)
            self._yield_to_successor()
            self.term.beat()

    def _yield_to_successor(self) -> None:
        """This host was taken for lost. The run is another session's now, so nothing may be torn down."""
        if self.term.is_superseded():
            os._exit(0)

    def _cancel_meanwhile(self) -> Verdict | None:
        if self.plan.client:
            time.sleep(_CLIENT_LAG)  # if it has got the same signal, it cancels the run
        try:
            self.watch.check()
        except watch.Ended as ended:
            return ended.verdict
        return None

    def _step_down(self) -> bool:
        try:
            self.term.step_down()
        except OSError:  # nobody could adopt the run either
            return False
        return True

    def _conduct(self) -> Verdict:
        self.watch.check()
        self.jobs.update()
        if not self.jobs.main:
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
                with trace.ignoring(NowhereElse):
                    self._again(verdict, "trying another node", fresh_tree=False, must_avoid=failed_on)
                    continue
            if not (self.may_start and verdict.retry and retried < self.settings.retries):
                return verdict
            retried += 1
            self._again(verdict, f"retry {retried} of {self.settings.retries}", fresh_tree=True, would_avoid=failed_on)

    def _follow(self) -> Verdict:
        while True:
            with fresh.tick():
                verdict = self.jobs.advance()
                self.logs.update(self.jobs.followers)
            if verdict:
                return verdict
            self.watch.pause(_TICK)

    def _may_move(self, verdict: Verdict) -> bool:
        """Its GPUs failed their check, and no part of the command has run."""
        main = self.jobs.main
        whole = main is not None and main.submission.via == "submit" and not main.submission.job.array
        return self.may_start and whole and verdict.source == "health" and verdict.command_code is None

    def _again(self, verdict: Verdict, why: str, *, fresh_tree: bool, **avoiding: list[str]) -> None:
        self.logs.await_output(self.jobs.followers)
        for follower in self.jobs.followers:
            if not follower.finished:
                follower.scheduler.cancel(follower.submission.job, teardown.JOB_PATIENCE)
        self._submit(fresh_tree=fresh_tree, **avoiding)
        messages.warn(*verdict.explain(), why)

    def _submit(self, *, fresh_tree: bool, **avoiding: list[str]) -> None:
        submitter = Submitter(self.record, self.plan, self.watch, before_sending=self.jobs.replace_all)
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
        queued = any(follower.scheduler.queues and follower.verdict == verdict for follower in self.jobs.followers)
        if finding and queued and len(hostlist.expand(verdict.node)) == 1:
            outcome = Outcome(
                verdict.node, "failed", self.record.key, verdict.job, self.record.header.stage, user_name()
            )
            incidents.record(outcome._replace(gpus=verdict.gpus, finding=finding), self.settings)

    def _conclude(self, verdict: Verdict) -> None:
        record, ending = self.record, teardown.Teardown(self.record, self.settings)
        with ending.step():
            record.write("verdict", verdict)
        with ending.step():
            self.jobs.update()  # a session that adopts a judged run has followed nothing yet
        followers = self.jobs.followers
        finished = {follower.submission.job.token for follower in followers if follower.finished}
        why = verdict if verdict.code else Verdict.cancelled("the run is over")
        ending.cancel_jobs(why, [follower.submission for follower in followers], finished)
        ending.stop()
        teardown.sweep(Store.of(record), self.settings)  # the command may itself have been `aicrun submit`
        with ending.step():
            for follower in followers:
                follower.look_at_payloads(record.execs())
            self.logs.await_output(followers)
            verdict = self.jobs.placed(verdict)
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


def _cancel_by_signal(number: int) -> None:
    raise watch.Ended(Verdict.cancelled("by its client, which could not write to the state directory"))


def serve(path: str, channel: str) -> int:
    with open(int(channel), "rb") as pipe:
        message = pipe.read()
    if message:  # else another client's session won the race
        record, orders = Record(Path(path)), files.decode(spawn.Orders, json.loads(message))
        messages.redirect(record.log_message)
        plain = dict(os.environ)
        os.environ.update(orders.plan.env or {})
        secrets.hide((orders.plan.env or {}).values())
        session = Session(record, orders)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, spawn.HELD)
        session.run()
        if record.closing() and not orders.nested:
            os.environ.clear()
            os.environ.update(plain)  # this run's secrets are not for the others
            spawn.adopt_vacant(Store.of(record))
    return 0
