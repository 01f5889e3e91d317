"""What --in-image adds to an exec's way to its command."""

from collections.abc import Mapping

from aicrun.containers.context import Context
from aicrun.containers.images import fetching
from aicrun.containers.owner import Owner
from aicrun.gpus.inventory import inventory
from aicrun.gpus.model import Machine
from aicrun.node import fencing
from aicrun.node.imaging import housing
from aicrun.node.imaging.box import Box
from aicrun.node.imaging.housing import Housing
from aicrun.node.work import Work
from aicrun.probe import Probe
from aicrun.records.record import Record
from aicrun.records.verdict import Finding, Verdict
from aicrun.runs import environment
from aicrun.runs.watch import Ended
from aicrun.schedulers.base import Pause


def fetch(work: Work, context: Context, record: Record, artifacts: str, pause: Pause) -> Housing:
    assert work.image
    house = Housing(work.image, record)
    try:
        house.fetch(Owner(context, inventory(Probe(), context.settings.vendor), record, direct=True), artifacts, pause)
    except fetching.DiskFull as error:
        advice = "Free some space there: `aicrun cleanup --orphans` removes the images that aicrun has brought."
        full = Finding("disk-full", "node", "the disk that holds this node's images is full.", error.args[1], advice)
        raise Ended(Verdict.infrastructure("health", error.args[0])._replace(findings=(full,))) from None
    return house


def fence(work: Work, house: Housing, context: Context, machine: Machine, env: Mapping[str, str]) -> fencing.Fenced:
    assert house.record
    if work.serves_steps:
        Box.start(house, context, machine, env)
        return fencing.fence(work, context, machine, house.record)
    setup, owner = house.setup(context, env), house.owner(context, machine)
    fenced = house.fenced(setup, owner, housing.interactive(), work.command, env)
    return fencing.Fenced(fenced.argv, {**environment.without_shims(), **fenced.changes})


def enter(
    work: Work, host: Record, context: Context, machine: Machine, record: Record, env: Mapping[str, str]
) -> fencing.Fenced:
    box = Box.of(host)
    assert box
    fenced = box.entering(Owner(context, machine, record, direct=True), work.command, work.forwarded, env)
    return fencing.Fenced(fenced.argv, {**environment.without_shims(), **fenced.changes})
