"""Which GPUs a job of a later SPUR has. The replies are written from its source, and come from a real gRPC server."""

import threading

import grpc
import pytest

from aicrun.containers import fence
from aicrun.errors import Refusal
from aicrun.probe import Recorder, Replay
from aicrun.schedulers import detect
from aicrun.settings import Settings
from tests.rig import later_spur, topologies
from tests.rig.later_spur import field, varint
from tests.unit import test_nvidia
from tests.unit.machines import Host, names
from tests.unit.test_spur_recorded import serve

# Of the machine `shuffled`: the ids of four GPUs, whose PCI ranks are 0, 2, 3 and 4.
D130, D129, D128, D134 = 0x10 << 16, 0x50 << 16, 0x70 << 16, 0x90 << 16
OURS = [128, 134]
STEP = {"SPUR_STEP_ID": "0", "SPUR_JOB_GPUS": "3,4"}
TASK = STEP | {"SPUR_NTASKS": "2"}
SILENT = None


def reply(devices, nodes="node1"):
    """A device is an id, or its bytes on the wire. An id that two nodes hold is given twice."""
    merged = [d if isinstance(d, bytes) else field(1, d) + field(2, devices.count(d)) for d in dict.fromkeys(devices)]
    gpus = field(1, b"gpu") + field(2, b"".join(field(1, device) for device in merged))
    resources = field(1, 2) + field(3, gpus) + field(4, 17)
    return field(1, 7) + field(3, b"ci") + field(7, 1) + field(23, nodes.encode()) + field(40, resources)


class Controller(grpc.GenericRpcHandler):
    reply, mint, ping = b"", None, later_spur.PING

    def service(self, call):
        def answer(request, context):
            if call.method.endswith("/Ping"):
                return self.ping
            if self.mint and not self.mint.accepts(dict(call.invocation_metadata).get("authorization")):
                context.abort(grpc.StatusCode.UNAUTHENTICATED, "authentication required")
            return self.reply

        return grpc.unary_unary_rpc_method_handler(answer)


@pytest.fixture
def controller(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SPUR_AUTH_SOCKET", "auth.sock")
    yield from serve(Controller())


@pytest.fixture
def resolve(tmp_path, controller):
    def machine_and_allocation(
        devices, allowed=None, env=None, nodes="node1", cgroup="/", masked=False, host="shuffled"
    ):
        """`allowed` gives the render minors that a device cgroup allows."""
        if isinstance(host, str):
            host = Host(tmp_path, host, allowed=None if allowed is None else [f"renderD{minor}" for minor in allowed])
        host.env = {"SPUR_JOB_ID": "7", **(env or {})}
        host.put("/proc/self/cgroup", f"0::{cgroup}\n")
        host.facts["tmpfs on /dev/dri"] = masked
        host.facts |= {f"section {name} of /etc/spur/spur.conf": {} for name in ("devices", "controller")}
        controller.reply = reply(devices or [], nodes)
        scheduler, machine = detect.survey(Settings(controller="" if devices is SILENT else controller.address), host)
        return machine, detect.allocation_of(scheduler, machine)

    return machine_and_allocation


def minors(resolved):
    return [int(name.removeprefix("renderD")) for name in names(resolved[1].gpus)]


TWO_NODES = {"nodes": "node[1-2]"}
IN_CGROUP = {"cgroup": "/spur/job_7_1/step_0"}
RESOLVED = {
    "pty": ([D128, D134], OURS, {}, OURS),
    "pty, unconfined": ([D128, D134], None, {}, OURS),
    "pty, ranks": ([3, 4], OURS, {}, OURS),
    "step": ([D128, D134], OURS, {"env": STEP}, OURS),
    "step, unconfined": ([D128, D134], None, {"env": STEP}, OURS),
    "step, ranks": ([3, 4], OURS, {"env": STEP}, OURS),
    "step, bound": ([D128, D134], None, {"env": STEP | {"SPUR_JOB_GPUS": "4"}}, [134]),
    "step, own share": ([D128, D134], [134], {"env": STEP | {"SPUR_JOB_GPUS": "4", "SPUR_LOCAL_GPUS": "0"}}, [134]),
    "step, own share, job's variable": ([D128, D134], [134], {"env": STEP | {"SPUR_LOCAL_GPUS": "0"}}, [134]),
    "step, share of none": ([D128, D134], [], {"env": STEP | {"SPUR_JOB_GPUS": ""}}, []),
    "task": ([D128, D134], OURS, {"env": TASK | {"ROCR_VISIBLE_DEVICES": "4"}}, [134]),
    "task, unconfined": ([D128, D134], None, {"env": TASK | {"ROCR_VISIBLE_DEVICES": "3"}}, [128]),
    "task, from 0": (
        [D128, D134],
        OURS,
        {"env": TASK | {"SPUR_LOCAL_GPUS": "0,1", "ROCR_VISIBLE_DEVICES": "1"}},
        [134],
    ),
    "batch": (SILENT, OURS, {"env": {"SPUR_JOB_GPUS": "3,4"}, "masked": True}, OURS),
    "no GPU": ([], [], {"env": {"SPUR_JOB_GPUS": ""}}, []),
    "whole node": ([bus << 16 for bus in range(0x10, 0x100, 0x20)], None, {}, list(range(128, 136))),
    "nodes alike": ([D128, D134] * 2, None, TWO_NODES, OURS),
    "nodes differ": ([D128, D134, D130, D134], OURS, TWO_NODES, OURS),
    "nodes differ, unconfined": ([D128, D134, D130, 0x42 << 16], None, TWO_NODES | {"env": STEP}, OURS),
    "nodes differ, ranks": ([3, 4, 0, 1], OURS, TWO_NODES | IN_CGROUP, OURS),
    "silent, the variable agrees": (SILENT, OURS, {"env": STEP}, OURS),
    "silent, in the job's cgroup": (SILENT, OURS, IN_CGROUP, OURS),
    "a new field beside the id": ([field(1, D128) + field(2, 1) + field(3, b"new")], None, {}, [128]),
    # The cards of `gaps` have four partitions each. The first two are in domain 1.
    "partition in the last byte": ([1 << 24 | 0x80 << 16 | 2, 0x80 << 16 | 3], None, {"host": "gaps"}, [130, 147]),
    "partition as a function": ([1 << 24 | 0x80 << 16 | 2 << 8], None, {"host": "gaps"}, [130]),
    "partition, confined": ([0x0A << 16 | 1], [153], {"host": "gaps"}, [153]),
}


@pytest.mark.parametrize(("devices", "allowed", "how", "expected"), RESOLVED.values(), ids=RESOLVED)
def test_a_job_gets_its_gpus(resolve, devices, allowed, how, expected):
    assert minors(resolve(devices, allowed, **how)) == expected


UNKNOWN = "a form that aicrun does not know"
REFUSED = {
    "other GPUs": ([D130, D129], OURS, {"env": STEP}, "controller does not name"),
    "fewer GPUs": ([D128], OURS, {}, "controller does not name"),
    "no GPUs": ([], OURS, {"env": STEP}, "controller does not name"),
    "more GPUs": ([D128, D134, D130], OURS, {}, "does not confirm how many"),
    "more GPUs on each node": ([D128, D134, D130, D130], OURS, TWO_NODES, "does not confirm how many"),
    "other ranks": ([0, 1], OURS, {"env": STEP}, "outside the job"),
    "bound to a neighbour's": ([D128, D134], None, {"env": STEP | {"SPUR_JOB_GPUS": "0"}}, "outside the job"),
    "bound, confined": ([D128, D134], OURS, {"env": STEP | {"SPUR_JOB_GPUS": "0"}}, "does not confirm how many"),
    "batch, another count": (SILENT, OURS, {"env": {"SPUR_JOB_GPUS": "3"}, "masked": True}, "does not confirm"),
    "nodes differ": ([D128, D134, D130, D129], None, TWO_NODES, "merges the GPUs"),
    "another node's job": ([D128, D134], OURS, {"nodes": "node2"}, "does not include node1"),
    "silent, unconfined": (SILENT, None, IN_CGROUP | {"env": STEP}, "address is not set"),
    "silent, in another cgroup": (SILENT, OURS, {"cgroup": "/spur/job_71_1"}, "does not confirm how many"),
    "no such address": ([0x42 << 16], None, {}, "names no GPU of this node"),
    "another domain": ([1 << 32 | D128], None, {}, "names no GPU of this node"),
    "a render minor": ([128, 134], OURS, {}, UNKNOWN),
    "more than 40 bits": ([1 << 40 | D128, D134], OURS, {}, UNKNOWN),
    "a ninth partition": ([D128 | 8], None, {}, UNKNOWN),
    "a function and a partition": ([D128 | 0x101], None, {}, UNKNOWN),
    "a string": ([field(1, b"0000:70:00.0") + field(2, 1)], None, {}, UNKNOWN),
    "packed": ([field(1, varint(D128) + varint(D134)) + field(2, 1)], OURS, IN_CGROUP, UNKNOWN),
    "fixed64": ([b"\x09" + D128.to_bytes(8, "little") + field(2, 1)], None, {}, UNKNOWN),
    "in another field": ([field(3, D128) + field(2, 1)], None, {}, UNKNOWN),
}


@pytest.mark.parametrize(("devices", "allowed", "how", "complaint"), REFUSED.values(), ids=REFUSED)
def test_a_conflict_or_an_unknown_id_is_refused(resolve, devices, allowed, how, complaint):
    with pytest.raises(Refusal, match=complaint):
        resolve(devices, allowed, **how)


@pytest.mark.parametrize(
    ("domain", "location"), [(0, 3 << 3), (1, 0), (0x4A21, 0), (0x10002, 0x0500)], ids=["bus 0", "1:0", "wide", "cut"]
)
def test_an_address_that_is_small_or_needs_more_than_32_bits(resolve, monkeypatch, domain, location):
    machine = topologies.machine([0x10, 0x20])
    machine["nodes"][-1]["properties"] |= {"domain": domain, "location_id": location}
    monkeypatch.setitem(topologies.GENERATED, "odd", machine)
    assert minors(resolve([later_spur.address_id(domain & 0xFFFF, location)], host="odd")) == [129]


def test_an_address_that_two_gpus_share_is_refused(resolve, monkeypatch):
    monkeypatch.setitem(topologies.GENERATED, "odd", topologies.machine([0x10, 0x10], domains=[0, 0x10000]))
    with pytest.raises(Refusal, match="several GPUs share"):
        resolve([0x10 << 16], host="odd")


@pytest.mark.parametrize("name", ["partitioned", *topologies.captured()])
def test_every_third_gpu_of_a_large_machine(resolve, name):
    gpus = [node["properties"] for node in topologies.load(name)["nodes"] if node["properties"]["simd_count"]][::3]
    devices = [later_spur.address_id(gpu.get("domain", 0), gpu["location_id"]) for gpu in gpus]
    expected = [gpu["drm_render_minor"] for gpu in gpus]
    assert minors(resolve(devices, host=name)) == minors(resolve(devices, expected, host=name)) == expected


@pytest.mark.parametrize(("devices", "masked"), [(SILENT, True), ([D128, D134], False)], ids=["batch", "step"])
def test_the_variable_is_translated_for_a_container_though_the_other_gpus_are_hidden(resolve, devices, masked):
    machine, allocation = resolve(devices, OURS, STEP, masked=masked)
    meant = fence.resolve_list("ROCR_VISIBLE_DEVICES", "3,4", allocation.gpus, allocation, machine)
    assert names(meant) == ["renderD128", "renderD134"]


@pytest.mark.parametrize(("devices", "allowed"), [([1], ["nvidia1"]), ([0, 1, 2], None)], ids=["part", "whole"])
def test_nvidia_gpus_need_no_table_and_a_private_dev_dri_says_nothing_of_them(resolve, tmp_path, devices, allowed):
    host = test_nvidia.machine(tmp_path, allowed=allowed).put("/etc/cdi/nvidia.yaml", "")
    _, allocation = resolve(devices, host=host, masked=True)
    assert sorted(names(allocation.gpus)) == (allowed or ["nvidia0", "nvidia1", "nvidia2"])
    with pytest.raises(Refusal, match="cannot tell"):
        resolve([0, 1], host=host, masked=True)


@pytest.fixture
def mint(controller):
    with later_spur.Mint("auth.sock") as controller.mint:
        threading.Thread(target=controller.mint.serve_forever, args=[0.01], daemon=True).start()
        yield controller.mint
        controller.mint.shutdown()


@pytest.mark.parametrize("token", ["", "left-from-the-jwt-plugin"])
def test_each_call_gets_a_credential_from_spurauthd(resolve, mint, monkeypatch, token):
    monkeypatch.setenv("SPUR_AUTH_TOKEN", token)
    assert minors(resolve([D128])) == minors(resolve([D128])) == [128]


@pytest.mark.parametrize(
    ("socket", "ping", "cause"),
    [
        ("missing.sock", later_spur.PING, "spurauthd at missing.sock gives none: .*No such file"),
        ("auth.sock", field(6, b"another audience"), "gives none: bad request"),
        ("auth.sock", b"", "refuses us: authentication required"),
    ],
    ids=["no daemon", "it declines", "the jwt plugin"],
)
def test_without_a_credential_only_the_kernel_can_answer(resolve, controller, mint, monkeypatch, socket, ping, cause):
    monkeypatch.setenv("SPUR_AUTH_SOCKET", socket)
    controller.ping = ping
    assert minors(resolve([D128, D134], OURS, STEP)) == OURS
    with pytest.raises(Refusal, match=cause):
        resolve([D128, D134], None, STEP)


def test_a_snapshot_replays_a_reply_of_an_unknown_form_as_a_refusal(controller):
    controller.reply = reply([field(1, b"text")])
    recorder, settings = Recorder(), Settings(controller=controller.address)
    for probe in (recorder, Replay(recorder.answers)):
        with pytest.raises(Refusal, match=UNKNOWN):
            detect.named("spur", settings, probe)._get_job("7")
