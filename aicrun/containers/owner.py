"""The exec on whose behalf a container command runs: what it owns, and what must happen before a create."""

import grp
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from aicrun import messages, trace
from aicrun.containers import fence, labels, squash
from aicrun.containers.context import Context
from aicrun.containers.engine import Engine
from aicrun.containers.guards.guarding import Guards
from aicrun.containers.request import GPU_GROUPS, Request
from aicrun.errors import AicrunError, Refusal
from aicrun.gpus import usage
from aicrun.gpus.model import KFD, Machine
from aicrun.records.record import Record


class Launch(NamedTuple):
    argv: list[str]
    detaches: bool = False  # its containers are meant to outlive it


class Owner:
    """`direct` is for a command that exec itself wraps. With no record, this is a dry run: nothing is changed."""

    def __init__(self, context: Context, machine: Machine, record: Record | None, *, direct: bool) -> None:
        self.context, self.machine, self.record, self.direct = context, machine, record, direct
        settings = context.settings
        spares_hip = usage.spares_hip_in_containers(settings.masks, context.masking.usage)
        self.holdings = fence.Holdings(context.allocation, machine, _gids(machine), settings.privileged, spares_hip)

    @property
    def is_task(self) -> bool:
        """Whatever such an exec's script leaves is kept for the job's later steps."""
        return self.record is not None and self.record.header.role == "task"

    def decide(self, request: Request, *, quiet: bool = False) -> fence.Fence:
        decided = fence.decide(request, self.holdings)
        if self.record:
            squash.note_binds(self.record, request.binds)
        if decided.view != "own" and not quiet:
            self.once(
                "advisory",
                "this container can open other jobs' GPUs (--privileged, or /dev with no device cgroup).",
                "It is confined by mask only, which is advisory. The `privileged` setting can drop or refuse the flag.",
            )
        return decided

    def labels_for(self, decided: fence.Fence | None, *, detaches: bool) -> dict[str, str]:
        found = dict(self.context.labels)
        if detaches and self.context.shared_scope:
            found[labels.SCOPE] = self.context.shared_scope
        if (detaches or self.is_task) and self.context.allocation.has_later_steps and self.context.settings.guard:
            found[labels.LASTS] = "job"
        if decided:
            found |= {labels.DEVICES: " ".join(gpu.device for gpu in decided.gpus), labels.VIEW: decided.view}
        return found

    def exempts(self, given: Mapping[str, str], what: str) -> bool:
        if exempt := given.get(labels.EXEMPT) == "all":
            said = f"{what} has the label {labels.EXEMPT}=all, so it is not fenced."
            messages.note(said)
            if self.record:
                self.record.log_event(exempt=what)
        return exempt

    def is_foreign(self, marks: Mapping[str, str]) -> bool:
        ours = (self.context.labels.get(labels.SCOPE), self.context.shared_scope)
        return labels.SCOPE in marks and marks[labels.SCOPE] not in ours

    def once(self, topic: str, *lines: str) -> None:
        is_new = True
        with trace.ignoring(OSError):
            is_new = self.record is None or self.record.write(f"said/{topic}", {}, replace=False)
        if is_new:
            messages.warn(*lines)

    def before_create(self, engine: Engine, *, gpus: bool, networks: bool = False) -> None:
        """Put the engine on file and have its guard ready."""
        if self.record is None:
            return
        if gpus:
            self._must_be_local(engine)
        Guards(self.record, self.context).ensure(engine, networks=networks, on_unguarded=self._warn_of_no_guard)

    def _warn_of_no_guard(self, error: AicrunError) -> None:
        self.once(
            "unguarded",
            f"running without a guard container: {error}",
            "If the job is killed outright, its containers stay until the next exec or `aicrun cleanup`.",
            "Set guard = false to silence this.",
        )

    def _must_be_local(self, engine: Engine) -> None:
        """Device names mean other GPUs on another machine. A pod's sidecar shares its node."""
        scheme, _, rest = (endpoint := engine.endpoint()).partition("://")
        host = re.sub(r".*@|:[0-9]*(/.*)?$", "", rest)
        local = host in ("localhost", "[::1]", os.uname().nodename) or host.startswith("127.")
        if scheme in ("ssh", "tcp") and not local and self.context.allocation.scheduler != "pod":
            raise Refusal(f"the engine is at {endpoint}, but the GPUs that we own are on this host.")


def _gids(machine: Machine) -> dict[str, int]:
    found = {}
    for path in (KFD, *(node for gpu in machine.gpus for node in (gpu.device, gpu.card) if node)):
        with trace.ignoring(OSError):
            found[path] = os.stat(path).st_gid
    for name in GPU_GROUPS:
        with trace.ignoring(KeyError):
            found[name] = grp.getgrnam(name).gr_gid
    # A node that is hidden from this process is still there for the daemon, most likely in /dev/kfd's group.
    return {gpu.device: found.get(KFD, 0) for gpu in machine.gpus} | found
