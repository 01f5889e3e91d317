"""Which kind of hold a request gets. Only that one's code is loaded, since a step's start is timed."""

from typing import TYPE_CHECKING

from aicrun.head.attachments.frames import Subscription
from aicrun.runs.backstop import Backstop
from aicrun.runs.world import World

if TYPE_CHECKING:
    from aicrun.head.attachments.run import Attachment
    from aicrun.head.attachments.step import StepAttachment

    Hold = Attachment | StepAttachment


def attach(request: Subscription, world: World, *, local: bool = False, backstop: Backstop | None = None) -> "Hold":
    if request.step:
        from aicrun.head.attachments.step import StepAttachment

        return StepAttachment(request, world, backstop=backstop)
    from aicrun.head.attachments.run import Attachment

    return Attachment(request, world, local=local, backstop=backstop)
