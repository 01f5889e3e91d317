"""How a job's pins go at its end: by the teardown of its exec, by a guard, or by a later cleanup.

An empty image carries the labels that say whose they are. A pin is removed by moving it there. That deletes no other
image, so the engine is left as it would be without aicrun.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from aicrun import trace
from aicrun.containers import image_lock, labels
from aicrun.containers.engine import Container, Engine
from aicrun.containers.guards import guard, job_guard
from aicrun.containers.images import pins
from aicrun.containers.images.store import Store
from aicrun.containers.owner import Owner
from aicrun.errors import AicrunError
from aicrun.records.record import Record
from aicrun.settings import Settings
from aicrun.waiting import Wait


class Pinning(NamedTuple):
    """On file with the exec that the job ends with, before the first pin is made."""

    engine: Engine
    scope: str


def begin(engine: Engine, owner: Owner) -> None:
    """Put the job's pins on file, and give them their empty image and their guard."""
    assert owner.record, "a dry run makes no image"
    context, scope = owner.context, owner.context.labels[labels.SCOPE]
    with image_lock.take(f"pins of {scope}", Wait("another command of this job", 3 * guard.START_TIMEOUT)):
        if Store(engine).inspect(pins.owner_of(scope).name):
            return
        last = job_guard.last_exec(owner.record, context)
        if last:
            last.write(f"pins/{engine.name}", Pinning(engine, scope))
        keepers = (last or owner.record).keepers()
        marks = context.labels | {labels.PROCESSES: " ".join(map(str, keepers))}
        marks |= {labels.LASTS: "job"} if context.allocation.job else {labels.EXEC: scope}
        _guard(engine, owner, marks, last)
        del marks[labels.SCOPE]  # or a prune of the job's own things would take the image
        written = " ".join(f"{name}={json.dumps(value)}" for name, value in (marks | {pins.LABEL: scope}).items())
        reply = engine.call(
            "import", f"--change=LABEL {written}", "-", pins.owner_of(scope).name, stdin=guard.EMPTY_TAR
        )
        if reply.code:
            raise AicrunError(f"{engine.kind} cannot make the image that holds this job's tags.", reply.complaint)
    with trace.ignoring(AicrunError):
        for _, remove in abandoned(engine, context.settings):
            remove()


def end(record: Record) -> list[str]:
    """Remove the pins of the job that ends with this exec. Return what is left."""
    return [trouble for use in record.read_all("pins", Pinning) if (trouble := _remove(*use))]


def end_after_job(record: Record, settings: Settings) -> None:
    """Remove the pins that a task had to leave for its job's later steps, if that job has ended."""
    for use in record.read_all("job-pins", Pinning):
        for _, remove in abandoned(use.engine, settings):
            remove()


def abandoned(engine: Engine, settings: Settings) -> Iterator[tuple[str, Callable[[], str | None]]]:
    """Yield the pins of this user's ended jobs, each job's with a function that removes them."""
    for image in Store(engine).listing(pins.LABEL, f"{labels.UID}={labels.of_job(None)[labels.UID]}"):
        if labels.abandoned(Container(image.id, "", dict(image.labels), created=image.created), settings):
            yield (
                f"the private tags of {labels.owner(image.labels)}",
                partial(_remove, engine, image.labels[pins.LABEL]),
            )


def _guard(engine: Engine, owner: Owner, marks: dict[str, str], last: Record | None) -> None:
    assert owner.record
    context, scope = owner.context, marks[labels.SCOPE]
    is_service = engine.kind == "docker" or engine in [gate.engine for gate in context.gates]
    if not (is_service and context.settings.guard) or engine.ids(f"{labels.GUARD}={_guard_token(scope)}"):
        return
    try:
        job_guard.start(engine, owner.record, context, marks, _guard_token(scope), f"{pins.LABEL}={scope}")
    except AicrunError as error:
        if last:
            last.mark("unguarded-pins")
        elif owner.has_session:
            owner.record.write(f"job-pins/{engine.name}", Pinning(engine, scope))
        if not owner.has_session:
            advice = "If the job is killed outright, they stay until your next job makes a tag, or `cleanup --orphans`."
            owner.once("unguarded", f"no guard can remove this job's private tags: {error}", advice)


def _guard_token(scope: str) -> str:
    return f"{scope}-pins"


def _remove(engine: Engine, scope: str) -> str | None:
    """Return the trouble, if there is any."""
    store = Store(engine)
    images = store.listing()
    empty = [image.id for image in images if image.labels.get(pins.LABEL) == scope]
    for pin in (pin for image in images if image.id not in empty for pin in image.pins if pin.scope == scope):
        engine.call("tag", empty[0], pin.name) if empty else store.delete(pin.name)
    if empty:
        engine.call("rmi", "--force", *empty)
    if store.listing(f"{pins.LABEL}={scope}"):  # its guard may have been quicker, so the exit code does not tell
        return f"the private tags below {pins.PREFIX}{scope} could not be removed"
    engine.remove(engine.ids(f"{labels.GUARD}={_guard_token(scope)}"))
    return None
