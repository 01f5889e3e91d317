"""One request, in the words of every reader. All must understand it alike."""

import copy
import shlex
from typing import NamedTuple

import pytest

from aicrun.containers import neighbours
from aicrun.containers.cli import compose, docker, parsing
from aicrun.containers.gate.specs import DockerSpec, LibpodSpec
from aicrun.containers.request import Request
from aicrun.errors import Refusal

NODE = "/dev/dri/renderD128"
CDI = {"cdi.k8s.io/x": "amd.com/gpu=all"}
FACTS = ("everything", "offered", "nodes", "picks", "count", "privileged", "places_cgroup", "opens_any_device")


class Case(NamedTuple):
    """None stands where an interface has no words for the request."""

    expected: dict | type
    line: str | None
    service: dict | None
    host_config: dict | None
    libpod: dict | None


def reserved(**device):
    return {"deploy": {"resources": {"reservations": {"devices": [device]}}}}


def requested(**device):
    return {"DeviceRequests": [device]}


ALL, NOTHING, PLACED = {"everything": True}, {}, {"places_cgroup": True}
CASES = {
    "all nodes": Case(
        ALL,
        "--device /dev/dri",
        {"devices": [{"source": "/dev/dri"}]},
        {"Devices": [{"PathOnHost": "/dev/dri"}]},
        {"devices": [{"path": "/dev/dri"}]},
    ),
    "a bind of one node": Case(
        {"nodes": [NODE]},
        f"--mount type=bind,src={NODE},dst=/x",
        {"volumes": [{"type": "bind", "source": NODE}]},
        {"Mounts": [{"Type": "bind", "Source": NODE}]},
        {"mounts": [{"type": "bind", "source": NODE}]},
    ),
    "a mount that is no bind": Case(
        NOTHING,
        "--mount type=tmpfs,src=/dev/dri,dst=/x",
        {"volumes": [{"type": "tmpfs", "source": "/dev/dri"}]},
        {"Mounts": [{"Type": "tmpfs", "Source": "/dev/dri"}]},
        {"mounts": [{"type": "tmpfs", "source": "/dev/dri"}]},
    ),
    "a rule for any device": Case(
        {"opens_any_device": True},
        "--device-cgroup-rule 'c *:* rwm'",
        {"device_cgroup_rules": ["c *:* rwm"]},
        {"DeviceCgroupRules": ["c *:* rwm"]},
        {"device_cgroup_rule": [{"type": "c"}]},
    ),
    "a CDI name": Case(
        {"picks": ["1"]},
        "--device amd.com/gpu=1",
        reserved(driver="cdi", device_ids=["amd.com/gpu=1"], capabilities=["gpu"]),
        requested(Driver="cdi", DeviceIDs=["amd.com/gpu=1"]),
        {"devices": [{"path": "amd.com/gpu=1"}]},
    ),
    "a CDI name as --gpus": Case(
        {"picks": ["1"]},
        "--gpus driver=cdi,device=amd.com/gpu=1",
        {"gpus": [{"driver": "cdi", "device_ids": ["amd.com/gpu=1"]}]},
        requested(Driver="cdi", DeviceIDs=["amd.com/gpu=1"], Capabilities=[["gpu"]]),
        None,
    ),
    "a CDI annotation": Case(
        Refusal,
        "--annotation cdi.k8s.io/x=amd.com/gpu=all",
        {"annotations": CDI},
        {"Annotations": CDI},
        {"annotations": CDI},
    ),
    "all GPUs": Case(ALL, "--gpus all", {"gpus": [{"count": -1}]}, requested(Count=-1, Capabilities=[["gpu"]]), None),
    "no GPU": Case(
        {"count": 0},
        "--gpus 0",
        reserved(count=0, capabilities=["gpu"]),
        requested(Count=0, Capabilities=[["gpu"]]),
        None,
    ),
    "an FPGA": Case(
        NOTHING,
        None,
        reserved(driver="xilinx", count=1, capabilities=["fpga"]),
        requested(Driver="xilinx", Count=1, Capabilities=[["fpga"]]),
        None,
    ),
    "an FPGA with no driver": Case(
        NOTHING, None, reserved(count=1, capabilities=["fpga"]), requested(Count=1, Capabilities=[["fpga"]]), None
    ),
    "an FPGA as --gpus, which adds the capability gpu": Case(
        {"count": 1},
        "--gpus driver=xilinx,count=1,capabilities=fpga",
        {"gpus": [{"driver": "xilinx", "count": 1, "capabilities": ["fpga"]}]},
        requested(Driver="xilinx", Count=1, Capabilities=[["fpga", "gpu"]]),
        None,
    ),
    "a vendor's runtime": Case(
        {"offered": True}, "--runtime amd", {"runtime": "amd"}, {"Runtime": "amd"}, {"oci_runtime": "amd"}
    ),
    "privileged": Case(
        {"privileged": True}, "--privileged", {"privileged": True}, {"Privileged": True}, {"privileged": True}
    ),
    "restarts": Case(
        PLACED,
        "--restart on-failure",
        {"deploy": {"restart_policy": {"condition": "on-failure"}}},
        {"RestartPolicy": {"Name": "on-failure"}},
        {"restart_policy": "on-failure"},
    ),
    "restarts, in compose's short form": Case(PLACED, "--restart always", {"restart": "always"}, None, None),
    "never restarts": Case(
        NOTHING,
        "--restart=",
        {"restart": "always", "deploy": {"restart_policy": {"condition": "none"}}},
        {"RestartPolicy": {"Name": "no"}},
        {"restart_policy": "no"},
    ),
    "a cgroup parent": Case(
        PLACED, "--cgroup-parent p", {"cgroup_parent": "p"}, {"CgroupParent": "p"}, {"cgroup_parent": "p"}
    ),
    "the host's cgroups": Case(
        PLACED, "--cgroupns host", {"cgroup": "host"}, {"CgroupnsMode": "host"}, {"cgroupns": {"nsmode": "host"}}
    ),
    "its own cgroups": Case(
        NOTHING,
        "--cgroupns host --cgroupns private --cgroup-parent=",
        {"cgroup": "private", "cgroup_parent": ""},
        {"CgroupnsMode": "private", "CgroupParent": ""},
        {"cgroupns": {"nsmode": "private"}},
    ),
}


def from_line(line, request):
    command = parsing.find_command(["docker", "run", *shlex.split(line)], ["docker"])
    docker._read(command, parsing.RUN.scan(shlex.split(line))[0], request)


def from_inspection(host_config, request):
    """A rootless engine, where a bind alone opens a device."""
    request.rootless = True
    neighbours._read({"HostConfig": host_config, "Mounts": host_config.get("Mounts")}, request)


READERS = {
    "command line": ("line", from_line),
    "compose": ("service", lambda service, request: compose.read(service, request, {})),
    "Docker's API": ("host_config", lambda host, request: DockerSpec({"HostConfig": host}).read(request)),
    "podman's API": ("libpod", lambda document, request: LibpodSpec(document).read(request)),
    "inspection": ("host_config", from_inspection),
}


@pytest.mark.parametrize(
    ("name", "reader"),
    [(name, reader) for name, case in CASES.items() for reader in READERS if getattr(case, READERS[reader][0])],
)
def test_every_reader_gives_the_same_answer(name, reader):
    case, (field, read), request = CASES[name], READERS[reader], Request()
    try:
        read(copy.deepcopy(getattr(case, field)), request)
        found = {fact: getattr(request, fact) for fact in FACTS if getattr(request, fact) != getattr(Request(), fact)}
    except Refusal:
        found = Refusal
    assert found == case.expected
