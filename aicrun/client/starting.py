"""What `submit`, `run` and `alloc` share: make the plan, see it through, and report."""

import json
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

from aicrun import messages, settings, text
from aicrun.ci import commit, github
from aicrun.ci import runner as ci
from aicrun.client import addresses, following, forwarding
from aicrun.client.viewer import Viewer, command_line, counting_losses
from aicrun.containers.images.flags import InImage
from aicrun.errors import UsageError
from aicrun.head import collect
from aicrun.head.frames import Subscription
from aicrun.records import files
from aicrun.records.verdict import Verdict
from aicrun.runs.plan import CI_VALUES, Plan
from aicrun.worktrees import source

_PART = 256 << 10
_LONGEST_VARIABLE = 127 << 10  # the kernel's limit
_UNWRITTEN = Verdict.infrastructure("aicrun", "the run has ended, but its verdict could not be written down")


class RunFlags(NamedTuple):
    """The flags that are no settings."""

    kind: Literal["submit", "run", "alloc"]
    cmd: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    repo: str = ""
    ref: str = ""
    send: str = ""
    stage: str = ""
    env: tuple[str, ...] = ()
    collect: tuple[str, ...] = ()
    collect_to: str = ""
    detach: bool = False
    ignore_job_failures: bool = False
    ci_context: bool = False
    image: InImage | None = None
    per_node: bool = False
    drop_artifacts: bool = False


def start(**given: Any) -> int:
    wishes = RunFlags(**{name: given.pop(name) for name in RunFlags._fields if name in given})
    return _Start(wishes, settings.chosen(given)).see_through()


def _empty_source() -> source.Source:
    """Name a worktree that starts empty after the CI job's workspace, for which it stands."""
    workspace = ci.workspace()
    return source.Source(source.name_for(Path(workspace).name)) if workspace else source.Source()


class _Start:
    def __init__(self, wishes: RunFlags, chosen: dict[str, Any]) -> None:
        self.wishes, self.chosen, self.mine = wishes, chosen, settings.Settings(**chosen)
        if wishes.send and wishes.repo:
            raise UsageError("--send takes the place of --repo. Give one of them.")
        if wishes.ci_context and wishes.detach:
            raise UsageError("--ci-context does not go with --detach: the step's files would have no way back.")
        collect.validate(wishes.collect)
        # The key is all that `alloc` prints, so that a script can take it.
        self.view = Viewer(Path(wishes.collect_to), starts=True, log_to=2 if wishes.kind == "alloc" else 1)
        self.courier = forwarding.StepFiles(self.view) if wishes.ci_context else None
        self.plan = self._plan()
        if wishes.send:
            from aicrun.worktrees import send

            packed = send.pack(wishes.send)
            self.view.handlers["want"] = lambda _: self._send(packed)

    def see_through(self) -> int:
        plan, mine = self.plan, self.mine
        if not plan.detach:
            way_back = self.chosen if mine.host else mine.anchored()._asdict() | {"lease": 0}
            addresses.note_started(addresses.StartedRun(plan.names.key, plan.token, way_back))
        request = Subscription(plan.names.key, plan, wants_files=bool(plan.collect))
        if plan.kind == "alloc":
            return self._allocate(request._replace(wants_folders=forwarding.mirror_folders(self.view)))
        attended = following.follow(request, self.chosen, self.view, plan.lease)
        if attended.verdict is None and plan.detach:
            print(self.view.key)
            messages.note(f"to follow it: {self._line('logs -f')}")
            return 0
        return self._report(attended)

    def _plan(self) -> Plan:
        wishes, token = self.wishes, files.new_token()
        names = ci.name_run(wishes.stage, wishes.cmd, self.mine.leg)
        if wishes.kind == "alloc" and names.artifacts:  # a step has only the key to tell one cluster from another
            names = names._replace(key=f"{names.key}-{token[:4]}")
        env = forwarding.values(wishes.env)
        image = wishes.image and wishes.image._replace(forwarded=tuple(env))
        if self.courier:
            env[CI_VALUES] = json.dumps(self.courier.variables | env)
            if len(env[CI_VALUES]) > _LONGEST_VARIABLE:
                raise UsageError(f"--ci-context: the step's variables are larger than {_LONGEST_VARIABLE >> 10} KiB.")
        ref = wishes.ref or commit.for_repository(wishes.repo)
        plan = Plan(wishes.kind, token, names, wishes.cmd, wishes.options, wishes.repo, ref, wishes.collect, env)
        return plan._replace(
            detach=wishes.detach,
            lease=0 if wishes.detach else following.lease_of(self.mine),
            command_decides=wishes.ignore_job_failures,
            image=image,
            per_node=wishes.per_node,
            drops_artifacts=wishes.drop_artifacts,
            sends=bool(wishes.send),
            source=source.of_folder(wishes.send) if wishes.send else _empty_source(),
            starts_empty=bool(self.mine.host and (self.courier or (wishes.kind == "alloc" and ci.on_runner()))),
            ci=self.courier.context if self.courier else None,
        )

    def _send(self, packed: BinaryIO) -> None:
        """If the connection is lost on the way, the next one asks again."""
        packed.seek(0)
        while self.view.feed("part", part := packed.read(_PART)) and part:
            pass

    def _allocate(self, request: Subscription) -> int:
        from aicrun.client.following import ClientWatchdog

        plan = self.plan
        ending = {"dry_run": False, "run": plan.names.key, "token": plan.token}
        minder = ClientWatchdog(self.chosen, "cleanup", ending, plan.lease)
        attended = following.follow(request, self.chosen, self.view, plan.lease)
        if attended.verdict is None and attended.was_cancelled:  # it became ready just then, and the minder ends it
            return self._report(attended._replace(verdict=Verdict.cancelled("as it became ready"), saw_end=False))
        if attended.verdict:
            if attended.saw_end or not self.view.key:
                minder.dismiss()
            return self._report(attended)
        addresses.note_allocation(self.view.key, self.chosen)
        if (plan.lease or ci.on_runner()) and not plan.detach:
            minder.hold(self.view.key)
        else:
            minder.dismiss()
        github.set_variables({addresses.KEY_VARIABLE: self.view.key})
        print(self.view.key)
        return 0

    def _report(self, attended: following.Outcome) -> int:
        verdict = attended.verdict or _UNWRITTEN
        if attended.saw_end:
            addresses.forget_started(self.plan.token)
        verdict = self.courier.checked(verdict) if self.courier else verdict
        verdict = counting_losses(verdict, self.view.losses(self.mine.host))
        if verdict.code:
            messages.error(*verdict.explain())
        if self.view.is_kept:
            messages.note(
                f"the job is kept for {text.duration(self.mine.keep_on_failure)}, with its worktree and containers.",
                f"To look around: {self._line('shell')}",
                f"To end it now: {self._line('cleanup', '--run')}",
            )
        github.conclude(self.view.key or self.plan.names.key, verdict)
        if self.courier:  # last, so that the command's own outputs win over ours
            self.courier.deliver()
        return attended.exit_code(verdict)

    def _line(self, verb: str, *options: str) -> str:
        return command_line(verb, self.mine.host, *options, self.view.key)
