"""Try a pull again that has failed for the network's sake."""

import re

from aicrun import messages
from aicrun.waiting import Pause

_TRANSIENT = (
    r"(HTTP|code|registry|:) (429|5\d\d)\b|toomanyrequests|connect: (connection refused|no route)|connection reset"
    r"|\bEOF\b|time(d )?out\b|deadline exceeded|broken pipe|stream error|server misbehaving|temporary failure"
)
_LONGEST_PAUSE = 60


class Retries:
    """The further tries of one pull, which wait 1 s, 3 s, 9 s and so on."""

    def __init__(self, image: str, count: int, pause: Pause) -> None:
        self.image, self.count, self.pause, self.done = image, count, pause, 0

    def wait_if_due(self, complaint: str) -> bool:
        """Return whether to try again after this complaint of the engine's, and if so, wait first."""
        if self.done >= self.count or not re.search(_TRANSIENT, complaint.replace(self.image, ""), re.IGNORECASE):
            return False
        seconds, self.done = min(3**self.done, _LONGEST_PAUSE), self.done + 1
        messages.note(f"pulling {self.image} failed. Retry {self.done} of {self.count} in {seconds} s:", complaint)
        self.pause(seconds)
        return True
