"""One request, in the words of every reader. All must understand it alike."""

import copy
import shlex
from typing import NamedTuple

import pytest

from aicrun.containers.cli import docker, parsing
from aicrun.containers.gate import specs
from aicrun.containers.gate.specs import DockerSpec, LibpodSpec
from aicrun.containers.request import Request
from aicrun.errors import Refusal

NODE = "/dev/dri/renderD128"
CDI = {"cdi.k8s.io/x": "amd.com/gpu=all"}
FACTS = (
    *("everything", "offered", "nodes", "picks", "count", "masks", "toolkit", "groups"),
    *("privileged", "places_cgroup", "binds_dev", "opens_any_device"),
)


class Case(NamedTuple):
    """None stands where an interface has no words for the request. An inspection has those of Docker's API."""

    expected: dict | type
    line: str | None
    docker: dict | None
    libpod: dict | None


def host(**fields):
    return {"HostConfig": fields}


def requested(**device):
    return host(DeviceRequests=[device])


def device(path, expected):
    return Case(expected, f"--device {path}", host(Devices=[{"PathOnHost": path}]), {"devices": [{"path": path}]})


def mount(kind, source, expected):
    return Case(
        expected,
        f"--mount type={kind},src={source},dst=/x",
        host(Mounts=[{"Type": kind, "Source": source}]),
        {"mounts": [{"type": kind, "source": source}]},
    )


def rule(written, structured, expected):
    libpod = {"device_cgroup_rule": [{"allow": True, **structured}]}
    return Case(expected, f"--device-cgroup-rule '{written}'", host(DeviceCgroupRules=[written]), libpod)


def variable(name, value, expected):
    """Under a vendor's runtime, without which an existing container's variables give it nothing."""
    return Case(
        {"offered": True, **expected},
        f"--runtime amd -e {name}={value}",
        {"Env": [f"{name}={value}"], **host(Runtime="amd")},
        {"oci_runtime": "amd", "env": {name: value}},
    )


ALL, NOTHING, PLACED, ONE_NODE = {"everything": True}, {}, {"places_cgroup": True}, {"nodes": [NODE]}
TOOLKIT = {"toolkit": {"AMD_VISIBLE_DEVICES"}}
CASES = {
    "all nodes": device("/dev/dri", ALL),
    "one node": device(NODE, ONE_NODE),
    "another device": device("/dev/fuse", NOTHING),
    "all devices": device("/dev", Refusal),
    "a bind of one node": mount("bind", NODE, ONE_NODE),
    "a bind of /dev": mount("bind", "/dev", {"binds_dev": True, "offered": True}),
    "a bind of /sys": mount("bind", "/sys", PLACED),
    "a mount that is no bind": mount("tmpfs", "/dev/dri", NOTHING),
    "a bind in its short form": Case(
        ALL, "-v /dev/dri/:/x:ro", host(Binds=["/dev/dri/:/x:ro"]), {"mounts": [{"source": "/dev/dri/"}]}
    ),
    "a bind by its options": Case(
        ALL, None, None, {"mounts": [{"type": "none", "source": "/dev/dri", "options": ["rbind"]}]}
    ),
    "an overlay": Case(ALL, "-v /dev/dri:/x:O", None, {"overlay_volumes": [{"source": "/dev/dri"}]}),
    "an anonymous volume": Case(NOTHING, "-v /dev/dri", host(Binds=["/dev/dri"]), {"volumes": [{"Dest": "/dev/dri"}]}),
    "a rule for any device": rule("c *:* rwm", {"type": "c"}, {"opens_any_device": True}),
    "a rule for all GPUs": rule("c 226:* rwm", {"type": "c", "major": 226}, ALL),
    "a rule for one GPU": rule("c 226:128 rwm", {"type": "c", "major": 226, "minor": 128}, ONE_NODE),
    "a rule with a null for its wildcard": rule("c 226:* rwm", {"type": "c", "major": 226, "minor": None}, ALL),
    "a rule for another device": rule("c 10:229 rwm", {"type": "c", "major": 10, "minor": 229}, NOTHING),
    "a CDI name": Case(
        {"picks": ["1"]},
        "--device amd.com/gpu=1",
        requested(Driver="cdi", DeviceIDs=["amd.com/gpu=1"]),
        {"devices": [{"path": "amd.com/gpu=1"}]},
    ),
    "a CDI name as --gpus": Case(
        {"picks": ["1"]},
        "--gpus driver=cdi,device=amd.com/gpu=1",
        requested(Driver="cdi", DeviceIDs=["amd.com/gpu=1"], Capabilities=[["gpu"]]),
        None,
    ),
    "a CDI annotation": Case(
        Refusal, "--annotation cdi.k8s.io/x=amd.com/gpu=all", host(Annotations=CDI), {"annotations": CDI}
    ),
    "all GPUs": Case(ALL, "--gpus all", requested(Count=-1, Capabilities=[["gpu"]]), None),
    "two GPUs": Case({"count": 2}, "--gpus 2", requested(Count=2, Capabilities=[["gpu"]]), None),
    "no GPU": Case({"count": 0}, "--gpus 0", requested(Count=0, Capabilities=[["gpu"]]), None),
    "a list of GPUs": Case(
        {"picks": ["0,1"]}, "--gpus device=0,1", requested(Count=0, DeviceIDs=["0", "1"], Capabilities=[["gpu"]]), None
    ),
    "an FPGA": Case(NOTHING, None, requested(Driver="xilinx", Count=1, Capabilities=[["fpga"]]), None),
    "an FPGA with no driver": Case(NOTHING, None, requested(Count=1, Capabilities=[["fpga"]]), None),
    "an FPGA as --gpus, which adds the capability gpu": Case(
        {"count": 1},
        "--gpus driver=xilinx,count=1,capabilities=fpga",
        requested(Driver="xilinx", Count=1, Capabilities=[["fpga", "gpu"]]),
        None,
    ),
    "a vendor's runtime": Case({"offered": True}, "--runtime amd", host(Runtime="amd"), {"oci_runtime": "amd"}),
    "a toolkit's list": variable("AMD_VISIBLE_DEVICES", "1", {"picks": ["1"], **TOOLKIT}),
    "a toolkit's none": variable("AMD_VISIBLE_DEVICES", "none", TOOLKIT),
    "a mask": variable("HIP_VISIBLE_DEVICES", "1", {"masks": {"HIP_VISIBLE_DEVICES": "1"}}),
    "groups": Case(
        {"groups": ["video", "7"]},
        "--group-add video --group-add audio --group-add 7",
        host(GroupAdd=["video", "audio", "7"]),
        {"groups": ["video", "audio", "7"]},
    ),
    "privileged": Case({"privileged": True}, "--privileged", host(Privileged=True), {"privileged": True}),
    "not privileged": Case(NOTHING, "--privileged=false", host(Privileged=False), {"privileged": False}),
    "restarts": Case(
        PLACED, "--restart on-failure:3", host(RestartPolicy={"Name": "on-failure"}), {"restart_policy": "on-failure"}
    ),
    "always restarts": Case(
        PLACED, "--restart always", host(RestartPolicy={"Name": "always"}), {"restart_policy": "always"}
    ),
    "never restarts": Case(NOTHING, "--restart=", host(RestartPolicy={"Name": "no"}), {"restart_policy": "no"}),
    "a cgroup parent": Case(PLACED, "--cgroup-parent p", host(CgroupParent="p"), {"cgroup_parent": "p"}),
    "the host's cgroups": Case(PLACED, "--cgroupns host", host(CgroupnsMode="host"), {"cgroupns": {"nsmode": "host"}}),
    "its own cgroups": Case(
        NOTHING,
        "--cgroupns host --cgroupns private --cgroup-parent=",
        host(CgroupnsMode="private", CgroupParent=""),
        {"cgroupns": {"nsmode": "private"}},
    ),
}


def from_line(line, request):
    command = parsing.find_command(["docker", "run", *shlex.split(line)], ["docker"])
    docker._read(command, parsing.RUN.scan(shlex.split(line))[0], request)


def from_inspection(document, request):
    """On a rootless engine, where a bind alone opens a device."""
    request.rootless, config = True, document["HostConfig"]
    binds = [{"Type": "bind", "Source": bind.split(":")[0]} for bind in config.get("Binds", ()) if ":" in bind]
    mounts = [*binds, *config.get("Mounts", ())]
    specs.read_inspection({"HostConfig": config, "Config": {"Env": document.get("Env")}, "Mounts": mounts}, request)


READERS = {
    "command line": ("line", from_line),
    "Docker's API": ("docker", lambda document, request: DockerSpec(document).read(request)),
    "podman's API": ("libpod", lambda document, request: LibpodSpec(document).read(request)),
    "inspection": ("docker", from_inspection),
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


@pytest.mark.parametrize(
    ("spec", "written"),
    [
        (DockerSpec, lambda name: host(VolumesFrom=[f"{name}:ro"], PidMode=f"container:{name}")),
        (LibpodSpec, lambda name: {"volumes_from": [f"{name}:ro"], "pidns": {"nsmode": "container", "value": name}}),
    ],
)
def test_both_apis_refer_to_the_jobs_own_containers(spec, written):
    given = spec(written("db"))
    given.resolve(lambda name: f"{name}-ours", str)
    assert given.document == spec(written("db-ours")).document
