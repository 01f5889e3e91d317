"""Which of a compose project's images a worktree must build.

Compose takes any image of the right name, but the one on the node may have been built from other sources.
"""

import os
from typing import Any, NamedTuple

from aicrun.containers.commands import compose_model
from aicrun.containers.engine import Engine
from aicrun.containers.images import pins
from aicrun.containers.images.store import Store
from aicrun.containers.owner import Owner

_LABEL = "aicrun.built"  # on an image that we have had built: the user's id and the image's name


class Builds(NamedTuple):
    worktree: str
    engine: Engine
    owner: Owner

    def remember(self, image: str) -> None:
        """Note that `compose build` makes this image, which must then not be built again with other arguments."""
        self.owner.memos.add(f"built {image} in {self.worktree}")

    def force(self, model: dict[str, Any]) -> None:
        """Have compose build each image that may be stale, and free those that earlier such builds have displaced."""
        for name, image in compose_model.built_images(model).items():
            service, maker = model["services"][name], f"{os.getuid()}/{image}"
            if service.get("pull_policy") == "always" or self._is_from_worktree(image) or self._is_from_registry(image):
                continue
            service["pull_policy"] = "build"
            compose_model.label(service["build"], {_LABEL: maker})
            # The age spares one that another build has just made, and is about to tag.
            displaced = (f"--filter=label={_LABEL}={maker}", "--filter=until=3s")
            self.engine.call("image", "prune", "--force", *displaced, lengthy=True)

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
        """Return whether compose would try to pull it, or would find one that is known to be pulled or pushed."""
        return "/" in image and ((found := Store(self.engine).inspect(image)) is None or bool(found.digests))
