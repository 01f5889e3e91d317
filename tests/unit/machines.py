"""Machines and allocations for tests that need no cluster."""

import errno
import json
import os

from aicrun.containers.context import Context
from aicrun.containers.owner import Owner
from aicrun.gpus.inventory import inventory
from aicrun.probe import Probe
from aicrun.programs import Reply
from aicrun.records.identity import Job
from aicrun.schedulers.base import Allocation, Place
from aicrun.settings import Settings
from tests.rig import sysfs, topologies


class Host(Probe):
    """A machine whose files lie under a folder. `allowed` makes the driver deny the other GPUs, as under a cgroup."""

    host, user, uid = "node1", "ci", 4242

    def __init__(self, root, topology=None, *, allowed=None, env=None, commands=None):
        self.root, self.allowed, self.env, self.commands = root, allowed, env or {}, commands or {}
        self.facts = {"slurmstepd": None, "privileged": False, "tmpfs on /dev/dri": False, "library nvml": None}
        self.denied = set()
        if topology and not (root / "sys").exists():
            root.mkdir(exist_ok=True)
            (root / "topology.json").write_text(json.dumps(topologies.load(topology)))
            sysfs.main(root / "topology.json", root)
        for minor, _, node, _ in map(str.split, (root / "gpus").read_text().splitlines() if topology else ()):
            self.put(f"/dev/dri/renderD{minor}", "")
            if allowed is not None and f"renderD{minor}" not in allowed:
                self.denied.add(f"/sys/class/kfd/kfd/topology/nodes/{node}")

    def put(self, path, content):
        file = self.root / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return self

    def ask(self, question, answer):
        return self.facts[question] if question in self.facts else answer()

    def var(self, name):
        return self.env.get(name)

    def read(self, path):
        if os.path.dirname(path) in self.denied:
            raise PermissionError(errno.EPERM, "Operation not permitted")
        return super().read(f"{self.root}{path}")

    def names(self, folder):
        return super().names(f"{self.root}{folder}")

    def exists(self, path):
        return super().exists(f"{self.root}{path}")

    def resolve(self, path):
        return path

    def find(self, program):
        return None

    def access(self, device):
        return "ok" if self.allowed is None or os.path.basename(device) in self.allowed else "EPERM"

    def call(self, argv, env=None, timeout=60):
        answer = next((out for start, out in self.commands.items() if " ".join(argv).startswith(start)), None)
        return Reply(1, "", "not answered") if answer is None else Reply(0, answer, "")


def names(gpus):
    return [gpu.name for gpu in gpus]


def owner(host, owned, *, direct=True, **settings):
    """A dry run in job 812, which holds these GPUs."""
    machine = inventory(host)
    gpus = tuple(gpu for gpu in machine.gpus if gpu.name in owned)
    ids = {gpu.device: str(rank) for rank, gpu in enumerate(machine.by_pci() or ())}
    allocation = Allocation("slurm", "node1", gpus, ("the test says so",), Job("slurm", "c", "812", "ci"), ids=ids)
    context = Context(
        allocation, Settings(**settings), {"aicrun.exec": "0" * 16, "aicrun.scope": "job812"}, Place(), "job812"
    )
    found = Owner(context, machine, None, direct=direct)
    gids = {"/dev/kfd": 110, "render": 110, "video": 44} | {gpu.device: 110 for gpu in machine.gpus}
    found.holdings = found.holdings._replace(gids=gids)
    return found


def shared_cases(name, key):
    """Real inputs, where a copy lies beside the checkout."""
    path = topologies.CAPTURES / "cases" / name
    return json.loads(path.read_text())[key] if path.exists() else []
