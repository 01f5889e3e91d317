"""SPUR without SPUR: its recorded replies come from a real gRPC server, and its recorded outputs from its commands."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from aicrun.errors import Refusal, Unreachable, UsageError
from aicrun.programs import Reply
from aicrun.records.identity import Job
from aicrun.records.verdict import Verdict
from aicrun.runs import judge
from aicrun.schedulers import clients, detect
from aicrun.schedulers.spur import rpc
from aicrun.settings import Settings
from tests.unit.machines import Host, names

RECORDED = json.loads((Path(__file__).parents[1] / "fixtures/spur.json").read_text())
JOBS = RECORDED["jobs"]
OURS = Job("spur", "", JOBS["two-gpus"]["id"], "ci", "0123456789abcdef")


class Controller(grpc.GenericRpcHandler):
    def __init__(self):
        self.tokens, self.fault = [], None

    def service(self, call):
        return (
            grpc.unary_unary_rpc_method_handler(self.get_job)
            if call.method == "/slurm.SlurmController/GetJob"
            else None
        )

    def get_job(self, request, context):
        self.tokens.append(dict(context.invocation_metadata()).get("authorization"))
        saved = next(job["GetJob"] for job in JOBS.values() if int(job["id"]) == request[1])
        if "status" in saved:
            context.abort(grpc.StatusCode[saved["status"]], saved["message"])
        reply = bytes.fromhex(saved["reply"])
        return self.fault(reply, context) if self.fault else reply


def serve(handler):
    server = grpc.server(ThreadPoolExecutor(2), [handler])
    handler.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield handler
    server.stop(0)


@pytest.fixture
def controller(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    yield from serve(Controller())


class SpurHost(Host):
    def call(self, argv, env=None, timeout=60):
        self.calls = [*getattr(self, "calls", []), argv]
        if argv[0] == "scontrol":
            return Reply(*next(job["scontrol"] for job in JOBS.values() if job["id"] == argv[-1]))
        return Reply(
            *RECORDED[self.commands.get(argv[0], {"scancel": "scancel of an unknown job"}.get(argv[0], argv[0]))]
        )


@pytest.fixture
def allocate(tmp_path, controller):
    def minors(job, address=controller.address, files=None, masked=None, **env):
        job_id = JOBS[job]["id"]
        host = SpurHost(
            tmp_path, "shuffled", allowed=masked, env={"SPUR_JOB_ID": job_id, "SLURM_JOB_ID": job_id, **env}
        )
        host.denied, host.facts["tmpfs on /dev/dri"] = set(), masked is not None
        host.facts |= {
            f"section {name} of /etc/spur/spur.conf": (files or {}).get(name, {}) for name in ("devices", "controller")
        }
        for path, content in (files or {}).items():
            if path.startswith("/"):
                host.put(path, content)
        return [
            int(name[7:])
            for name in names(detect.allocation_of(*detect.survey(Settings(controller=address), host)).gpus)
        ]

    return minors


@pytest.mark.parametrize(("job", "minors"), [("two-gpus", [129, 131]), ("same-on-two-nodes", [130]), ("no-gpu", [])])
def test_a_pty_job_is_decoded_from_get_job(allocate, job, minors):
    assert allocate(job) == minors


def test_a_step_uses_its_variable_where_the_reply_is_merged_and_its_slice_among_tasks(allocate):
    assert allocate("differs-by-node", SPUR_JOB_GPUS="0,3") == [128, 130]
    assert allocate("two-gpus", SPUR_JOB_GPUS="1,2", SPUR_STEP_ID="0", SPUR_NTASKS="2", ROCR_VISIBLE_DEVICES="2") == [
        129
    ]
    assert allocate("no-gpu", SPUR_JOB_GPUS="0,1") == []


def test_a_masked_dev_dri_needs_no_controller_but_must_agree_with_the_variable(allocate):
    assert allocate("two-gpus", "", masked=["renderD129", "renderD131"], SPUR_JOB_GPUS="1,2") == [129, 131]
    assert allocate("no-gpu", "", masked=[], SPUR_JOB_GPUS="1,2") == []
    with pytest.raises(Refusal, match="disagree"):
        allocate("two-gpus", "", masked=["renderD129", "renderD130"], SPUR_JOB_GPUS="1,2")


def test_a_configured_device_table_is_reproduced(allocate):
    gres = {"auto_detect": False, "gres": [{"name": "gpu", "file": "/dev/dri/renderD[135,134,133]"}]}
    assert allocate("two-gpus", files={"devices": gres}) == [133, 134]
    devices = [{"containerEdits": {"deviceNodes": [{"path": f"/dev/dri/card{n}"}]}} for n in (3, 1, 2)]
    assert allocate(
        "two-gpus", files={"/etc/cdi/amd.json": json.dumps({"kind": "amd.com/gpu", "devices": devices})}
    ) == [129, 130]


@pytest.mark.parametrize(
    ("job", "how", "complaint"),
    [
        ("differs-by-node", {}, "merges the GPUs"),
        ("completed", {}, "not a running job"),
        ("unknown", {}, "does not know job 99"),
        ("two-gpus", {"address": ""}, "address is not set"),
        ("two-gpus", {"SPUR_JOB_GPUS": "0"}, "outside the job"),
        ("two-gpus", {"files": {"/etc/cdi/nvidia.yaml": ""}}, "only JSON"),
        (
            "two-gpus",
            {"files": {"devices": {"gres": [{"name": "gpu", "file": "/dev/dri/renderD128"}]}}},
            "one GPU of its own",
        ),
    ],
)
def test_an_ambiguous_answer_is_refused(allocate, job, how, complaint):
    with pytest.raises(Refusal, match=complaint):
        allocate(job, **how)


def redact(reply, context):
    job = rpc._message("Job").FromString(reply)
    job.ClearField("nodelist"), job.ClearField("resources")
    return job.SerializeToString()


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (redact, "redacted"),
        (lambda reply, context: reply[:-3] + b"\xff", "cannot be decoded"),
        (lambda reply, context: context.abort(grpc.StatusCode.UNAUTHENTICATED, "bad token"), "bad token"),
        (lambda reply, context: context.abort(grpc.StatusCode.UNAVAILABLE, "no leader"), "gRPC status 14 no leader"),
    ],
)
def test_a_bad_reply_is_never_taken_for_no_gpus(allocate, controller, fault, complaint):
    controller.fault = fault
    with pytest.raises(Refusal, match=complaint):
        allocate("two-gpus")


def test_controllers_that_are_down_or_silent_are_passed_over(controller, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        dead = [f"127.0.0.1:{each.getsockname()[1]}" for each in (closed, silent)]
        with monkeypatch.context() as patch, pytest.raises(Unreachable, match=r"(?s)refused.*timed out"):
            patch.setattr(rpc, "CALL_TIMEOUT", 0.1)
            rpc.get_job(dead, 2)
        threading.Thread(target=lambda: [silent.accept()[0].close() for _ in range(2)], daemon=True).start()
        assert rpc.get_job([*dead, controller.address], 2)["gpus"] == {"1": 1, "2": 1}


def test_the_token_comes_from_the_variable_or_a_private_file(controller, monkeypatch, tmp_path):
    (tmp_path / ".spur").mkdir()
    (file := tmp_path / ".spur/token").write_text("from-file\n")
    for mode, variable in [(0o644, ""), (0o600, ""), (0o600, "from-variable")]:
        file.chmod(mode), monkeypatch.setenv("SPUR_AUTH_TOKEN", variable)
        rpc.get_job([controller.address], 2)
    assert controller.tokens == [None, "Bearer from-file", "Bearer from-variable"]


def spur(tmp_path, **commands):
    return detect.named("spur", Settings(), SpurHost(tmp_path, commands=commands))


@pytest.mark.parametrize(("job", "own", "code"), [("completed", 0, 0), ("failed", 3, 3), ("cancelled", None, 143)])
def test_verdicts(tmp_path, job, own, code):
    [status] = spur(tmp_path).lookup(JOBS[job]["id"])
    assert status.final and judge.of_job(status, None if own is None else Verdict.of_command(own)).code == code


def test_a_job_is_found_by_its_token_and_a_cancel_is_read_back(tmp_path):
    scheduler = spur(tmp_path)
    assert scheduler.find(OURS.token) == [OURS.id] and scheduler.lookup("99") == []
    assert [status.state for status in scheduler.cancel(OURS, timeout=0)] == ["RUNNING"]  # though scancel exited 0
    assert scheduler.cancel(OURS._replace(id=JOBS["pending"]["id"]), timeout=0) == []
    assert [argv for argv in scheduler.probe.calls if argv[0] == "scancel"] == [["scancel", OURS.id]]


def test_preempted_is_not_final(tmp_path):
    [status] = spur(tmp_path).parse(JOBS["two-gpus"]["scontrol"][1].replace("RUNNING", "PREEMPTED"))
    assert not status.final


def test_submitting(tmp_path):
    new = OURS._replace(id="", token="f" * 16)
    assert spur(tmp_path).submit(new, "script", [], {}).id == RECORDED["sbatch"][1].strip()
    with pytest.raises(UsageError, match="--wait"):
        spur(tmp_path, sbatch="sbatch --wait").submit(new, "script", [], {})
    with pytest.raises(clients.NotSubmitted):
        spur(tmp_path, sbatch="no controller").submit(new, "script", [], {})


def test_spur_is_detected_by_its_sbatch(tmp_path):
    host = SpurHost(tmp_path, commands={"sbatch": "version"})
    host.find = {"sbatch": "/usr/bin/sbatch"}.get
    assert detect.detect(Settings(), host).name == "spur"
