"""Which kind of hold a request gets. Only that one's code is loaded, since a step's start is timed."""

from typing import TYPE_CHECKING

from aicrun.head.frames import Subscription
from aicrun.runs.watch import Failsafe
from aicrun.runs.world import World

if TYPE_CHECKING:
    from aicrun.head.attach import RunAttachment, StepAttachment

    Hold = RunAttachment | StepAttachment


def attach(request: Subscription, world: World, *, local: bool = False, failsafe: Failsafe | None = None) -> "Hold":
    if request.step:
        from aicrun.head.attach import StepAttachment

        return StepAttachment(request, world, failsafe=failsafe)
    from aicrun.head.attach import RunAttachment

    return RunAttachment(request, world, local=local, failsafe=failsafe)
