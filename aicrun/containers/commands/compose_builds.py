"""Which of a compose project's images a worktree must build.

Compose takes any image of the right name, but the one on the node may have been built from other sources.
"""

from typing import NamedTuple

from aicrun.containers.engine import Engine
from aicrun.containers.images import pins
from aicrun.containers.owner import Owner


class Builds(NamedTuple):
    worktree: str
    engine: Engine
    owner: Owner

    def remember(self, image: str) -> None:
        """Note that `compose build` makes this image, which must then not be built again with other arguments."""
        self.owner.memos.add(f"built {image} in {self.worktree}")

    def is_needed(self, image: str) -> bool:
        return not (self._is_from_worktree(image) or self._is_from_registry(image))

    def _is_from_worktree(self, image: str) -> bool:
        """A job may have several worktrees. An image that it has made in another way counts for the first to ask."""
        memos, first = self.owner.memos, f"{image} was first wanted in {self.worktree}"
        if not memos.has(f"wanted {image}"):
            memos.add(first)
            memos.add(f"wanted {image}")
        was_built = memos.has(f"built {image} in {self.worktree}")
        if was_built and not self.owner.gate:  # Only the gate sees what compose builds.
            return True
        return (was_built or memos.has(first)) and pins.is_pinned(self.engine, self.owner.context.scopes[0], image)

    def _is_from_registry(self, image: str) -> bool:
        """Return whether compose would try to pull it, or would find one that has been pulled or pushed."""
        digests = ("image", "inspect", "--format={{len .RepoDigests}}", image)
        return "/" in image and self.engine.call(*digests).out.strip() != "0"
