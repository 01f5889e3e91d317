"""The one container that an allocation's steps share, and how a step enters it."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from aicrun import programs, trace
from aicrun.containers.context import Context
from aicrun.containers.engine import Engine
from aicrun.containers.owner import Launch, Owner
from aicrun.errors import AicrunError, Refusal
from aicrun.gpus.model import Machine
from aicrun.node.imaging import housing
from aicrun.node.imaging.housing import Housing
from aicrun.node.in_image import Setup
from aicrun.records.record import Record
from aicrun.runs import environment
from aicrun.worktrees import worktree

_IDLING = ("sh", "-c", "while :; do sleep 3600; done")
_START_PATIENCE = 300
# An engine leaves the processes of an `exec` running when its client ends. They are known by their exec's token.
# The oldest are signalled first, or a shell could see its child die and go on to its next line.
_ENDING = """
born() { pid=$1; read -r stat <"/proc/$pid/stat" && set -- ${stat##*) } && echo "${20} $pid"; }
members() {
    for p in /proc/[0-9]*; do grep -qs "$0" $p/environ && born ${p#/proc/}; done | sort -k1,1n -k2,2n | cut -d' ' -f2
}
kill -TERM $(members); left=$1
while [ $left -gt 0 ] && [ "$(members)" ]; do sleep 0.1; left=$((left - 1)); done
for round in 1 2 3; do pids=$(members); [ "$pids" ] || break; kill -KILL $pids; done
"""


class Box(NamedTuple):
    """Apptainer has no container to enter. Its image cannot be changed, so its steps share only folders."""

    program: str
    engine: Engine | None
    setup: Setup
    id: str = ""

    @staticmethod
    def start(house: Housing, context: Context, machine: Machine, env: Mapping[str, str]) -> None:
        assert house.record
        worktree.scratch_of(house.record.root).mkdir(exist_ok=True)
        box = Box(*house.runtime, house.setup(context, env))
        if box.engine:
            fenced = house.fenced(box.setup, house.owner(context, machine), ["--detach"], _IDLING, env)
            reply = programs.call(
                fenced.argv, env=environment.changed(dict(fenced.changes), env), timeout=_START_PATIENCE
            )
            if reply.code:
                raise Refusal(f"the container from {house.wish.image} did not start.", reply.complaint)
            box = box._replace(id=reply.out.split()[-1])
        house.record.write("box", box)

    @staticmethod
    def of(host: Record) -> "Box | None":
        return host.read("box", Box)

    def entering(self, owner: Owner, command: Sequence[str], names: Sequence[str], env: Mapping[str, str]) -> Launch:
        passed = tuple(dict.fromkeys([*housing.variables_in(env), *names, *self.setup.wish.forwarded]))
        setup = self.setup._replace(directory=os.getcwd(), names=tuple(name for name in passed if name in env))
        if self.engine is None:
            return housing.in_apptainer(self.program, setup, owner, command, env)
        options = [*housing.interactive(), f"--workdir={setup.directory}", *(f"--env={name}" for name in setup.names)]
        return housing.through_fence([self.program, "exec", *options, self.id, *command], owner)

    def end_processes(self, token: str, grace: float) -> None:
        if self.engine:
            with trace.ignoring(AicrunError):
                command = ("sh", "-c", _ENDING, token, str(round(grace * 10)))
                self.engine.call("exec", self.id, *command, timeout=2 * grace + 30, lengthy=True)
