"""An allocation's steps. The client's hold and the server are the real code, round a step that only lets time pass."""

import dataclasses
import json

from aicrun.errors import AicrunError
from aicrun.head.attach import StepAttachment
from aicrun.head.frames import Subscription
from aicrun.node import steps
from aicrun.node.steps import Server
from aicrun.records import files
from aicrun.records.verdict import Verdict
from aicrun.runs import watch
from aicrun.runs.steps import Order, StepResult
from tests.simulation.hosts import FakeWorld

IDLE = 20


@dataclasses.dataclass
class Step:
    """What was asked, and what truly happened."""

    token: str
    code: int
    duration: float
    hosts: list = dataclasses.field(default_factory=list)  # an exec for each time that it has begun
    finished: bool = False
    shown: Verdict | None = None


def client(site, key, step):
    try:
        attachment = StepAttachment(Subscription(key, step=Order(step.token, ("work",))), FakeWorld(site))
        for kind, data in attachment.frames():
            attachment.renew()
            if kind == "end":
                step.shown = files.decode(Verdict, json.loads(data)["verdict"])
    except AicrunError:
        return 1
    return 0


def serve(site, job, host, waiting):
    """In place of the command. It ends only with the run."""

    def start(folder):
        process = site.kernel.spawn(job.node, "step", lambda: _run(site, folder, host), host.header.token)
        return lambda: process.alive

    server = Server(host, site.kernel, start)
    while True:
        server.turn()
        server.end_if_idle(IDLE)
        waiting.pause(0.1)


def _run(site, folder, host):
    def carry_out(order):
        step = next(step for step in site.steps if step.token == order.token)
        world = FakeWorld(site)
        waiting = watch.Watch(world.clock, world.signals(), watch.on_file(host.sentinel))
        waiting.check()
        step.hosts.append(host.path)
        end = site.kernel.time + step.duration
        while site.kernel.time < end:
            waiting.pause(0.1)
        step.finished = True
        return StepResult(Verdict.of_command(step.code))

    steps.claim_and_run(folder, site.kernel, carry_out)
