"""Remove containers and their networks, always by label and then by id."""

import contextlib
import os
import threading
from collections.abc import Iterator

from aicrun import messages, text, trace
from aicrun.containers import daemon, helpers, labels
from aicrun.containers.context import EngineUse
from aicrun.containers.engine import Container, Engine
from aicrun.containers.gate import names
from aicrun.containers.images.store import Image
from aicrun.errors import AicrunError
from aicrun.settings import Settings


class Stopping:
    """The end of one exec's containers on one engine. They get their grace while the exec's processes get theirs."""

    def __init__(self, use: EngineUse, token: str, grace: float, *, tells: bool = False) -> None:
        self.use, self.token, self.grace, self.tells = use, token, grace, tells
        self.label = use.label or f"{labels.EXEC}={token}"
        self.seen: list[str] | None = None
        self._stopping = threading.Thread(target=self._stop)
        self._stopping.start()

    def _stop(self) -> None:
        with trace.ignoring(AicrunError, OSError):  # `finish` asks again, and reports the trouble.
            self.seen = self.use.engine.ids(self.label)
            if self.tells:
                _tell_of_running(self.use.engine.inspect(self.seen))
            if self.seen and self.grace >= 1:
                self.use.engine.call(
                    "stop", "-t", str(int(self.grace)), *self.seen, timeout=self.grace + 1, lengthy=True
                )

    def finish(self, settled: bool) -> list[str]:
        """Remove the containers, and return what is left. `settled` means that no process could have created more."""
        self._stopping.join()
        engine = self.use.engine
        found = self.seen if settled and self.seen is not None else engine.ids(self.label)
        while found:
            if left := engine.remove(found):
                return [f"container {container[:12]} could not be removed" for container in left]
            found = engine.ids(self.label)
        is_service = engine.kind == "docker" or engine.endpoint()
        if is_service and not self.use.guarded:  # A kill may have cut a guard's start short.
            remove_guards(engine, self.token)
        return _remove_networks(engine, self.label) if self.use.networks else []


def _tell_of_running(containers: list[Container]) -> None:
    if running := sorted(names.as_given(container) for container in containers if container.state == "running"):
        messages.note(
            f"removing {text.count(len(running), 'container')} that the command has left running: {', '.join(running)}",
            "With `exec --keep-containers` they last until the job, CI job or login session ends.",
        )


def remove_guards(engine: Engine, token: str) -> list[str]:
    """Remove the guards with this token, and return what is left."""
    return [f"guard {left[:12]} could not be removed" for left in engine.remove(engine.ids(f"{labels.GUARD}={token}"))]


def _remove_networks(engine: Engine, label: str) -> list[str]:
    left = []
    for kind in ("network", "volume"):
        if (found := engine.ids(label, kind=kind)) and engine.call(kind, "rm", *found).code:
            left += [f"{kind} {name} is still in use" for name in engine.ids(label, kind=kind)]
    return left


def abandoned(engine: Engine, settings: Settings) -> list[Container]:
    """Return the user's containers whose exec or job has ended. A guard or helper that has started ends by itself."""
    verdicts: dict[tuple[str | None, ...], bool] = {}

    def is_abandoned(container: Container) -> bool:
        owner = tuple(map(container.labels.get, (labels.EXEC, labels.JOB, labels.SUBMITTED, labels.HELPER)))
        if owner not in verdicts:
            verdicts[owner] = labels.abandoned(container, settings)
        return verdicts[owner]

    mine = engine.containers(f"{labels.UID}={os.getuid()}")
    may_stay = [c for c in mine if c.state == "created" or not {labels.GUARD, labels.HELPER} & c.labels.keys()]
    found = list(filter(is_abandoned, may_stay))
    return [container for container in found if not has_inherited_labels(engine, container)]


def has_inherited_labels(engine: Engine, container: Container) -> bool:
    """Return whether its labels come from an image that was committed past the gate. Then it may be anybody's."""
    image, token = (container.inspection or {}).get("Image"), container.labels.get(labels.EXEC)
    if not (image and token):
        return False
    return any(Image.described(said).labels.get(labels.EXEC) == token for said in engine.describe("image", [image]))


def remove(engine: Engine, containers: list[Container]) -> list[Container]:
    """Remove these containers with the networks and volumes of their execs, and return those that are left."""
    left = engine.remove(container.id for container in containers)
    for token in {token for container in containers if (token := container.labels.get(labels.EXEC))}:
        _remove_networks(engine, f"{labels.EXEC}={token}")
    return [container for container in containers if container.id in left]


def reap(engine: Engine, settings: Settings) -> None:
    """Remove the user's abandoned containers, and say so."""
    with trace.ignoring(AicrunError, OSError):  # An engine that is down fails the user's own command next.
        found = abandoned(engine, settings)
        left = remove(engine, found)
        for container in found:
            if container not in left:
                messages.note(f"removed container {container.name}, left by {labels.owner(container.labels)}")


@contextlib.contextmanager
def reaping_meanwhile(engine: Engine, settings: Settings) -> Iterator[None]:
    """Remove the user's abandoned containers in a thread, while the block runs."""
    reaper = threading.Thread(target=reap, args=(engine, settings))
    reaper.start()
    try:
        yield
    finally:
        reaper.join()


def reclaim(engine: Engine, folder: str) -> None:
    """Give the user back the files that containers wrote as root, or as a mapped user."""
    if engine.rootless:
        engine.call("unshare", "chown", "-hR", "0:0", folder, timeout=600, lengthy=True)
    elif daemon.is_known(engine):  # A wrong guess would give the whole folder to another user.
        rootless = daemon.is_rootless(engine)
        owner = "0:0" if rootless else f"{os.getuid()}:{os.getgid()}"  # A rootless daemon's root is the user.
        helpers.run(engine, folder, ["chown", "-hR", owner, helpers.TREE], capabilities=("CHOWN", "DAC_OVERRIDE"))
