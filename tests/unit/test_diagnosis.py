import tracemalloc

import pytest

from aicrun.health import diagnosis
from aicrun.settings import Settings

SAMPLES = {
    "ecc": ["RuntimeError: CUDA error: uncorrectable ECC error encountered"],
    "gpu-lost": ["Unable to determine the device handle for GPU 0000:3B:00.0: GPU is lost.  Reboot the system"],
    "driver": [
        "Failed to initialize NVML: Driver/library version mismatch",
        "ROCk module is NOT loaded, possibly no GPU devices",
    ],
    "gpu-busy": [
        "ValueError: Free memory on device cuda:0 (49.0/287.98 GiB) on startup is less than desired GPU memory utilization (0.9, 259.19 GiB)."
    ],
    "gpu-unavailable": [
        "(RayWorkerWrapper pid=91) RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable"
    ],
    "interconnect": [
        "RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution",
        "NCCL WARN NET/IB : Got async event : port error",
    ],
    "engine-down": [
        "docker: Cannot connect to the Docker daemon at unix:///var/run/docker.sock. Is the docker daemon running?",
        "failed to connect to the docker API at unix:///var/run/docker.sock; check if the path is correct",
    ],
    "disk-full": ["docker: write /var/lib/docker/tmp/GetImageBlob1: no space left on device."],
    "gpu-hang": ["HW Exception by GPU node-4 (Agent handle: 0x5581) reason :GPU Hang"],
    "memory-fault": [
        "Memory access fault by GPU node-2 (Agent handle: 0x55d1) on address 0x7f00. Reason: Page not present"
    ],
    "gpu-oom": [
        "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB.",
        "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8589934592 bytes.",
        "ResourceExhaustedError: OOM when allocating tensor with shape[64,512]",
    ],
    "wrong-architecture": ["RuntimeError: HIP error: invalid device function"],
    "old-driver": ["CUDA error: CUDA driver version is insufficient for CUDA runtime version"],
    "gpu-permission": ["Unable to open /dev/kfd read-write: Permission denied"],
    "no-gpu": [
        "RuntimeError: No HIP GPUs are available",
        "failed call to cuInit: CUDA_ERROR_NO_DEVICE: no CUDA-capable device is detected",
    ],
    "ray-mask": ["RuntimeError: Please use HIP_VISIBLE_DEVICES instead of ROCR_VISIBLE_DEVICES"],
    "gpu-index": [
        "RuntimeError: HIP error: invalid device ordinal",
        "NCCL WARN Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 5000",
    ],
    "shared-memory": ["NCCL WARN Error while creating shared memory segment /dev/shm/nccl-Ab12 (size 9637888)"],
    "port-taken": ["OSError: [Errno 98] Address already in use", "Error: listen EADDRINUSE: address in use :::8000"],
    "worker-killed": ["traceback : Signal 9 (SIGKILL) received by PID 4711"],
    "collective": ["[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE)"],
    "host-oom": ["ray.exceptions.OutOfMemoryError: Work was killed due to the node running low on memory."],
    "image": [
        "docker: Error response from daemon: pull access denied for app, repository does not exist",
        "docker: Error response from daemon: error from registry: denied",
    ],
    "engine-permission": [
        "permission denied while trying to connect to the Docker daemon socket at unix:///var/run/docker.sock"
    ],
}
KNOWN = diagnosis.signatures(Settings())


def test_every_signature_has_a_sample():
    assert [signature.cause for signature in KNOWN] == list(SAMPLES)


@pytest.mark.parametrize(("cause", "line"), [(cause, line) for cause, lines in SAMPLES.items() for line in lines])
def test_a_known_message_gives_its_cause_evidence_and_advice(cause, line):
    [finding] = diagnosis.scan([f"before\n{line}\nafter"], KNOWN)
    assert (finding.cause, finding.evidence) == (cause, f"log: {line}") and finding.advice and not finding.hard


def test_a_sites_signatures_come_first_and_a_broken_table_is_only_a_warning(tmp_path, capsys):
    entry = "[[signature]]\ncause = 'lustre'\nblame = 'node'\nsummary = 'no scratch'\npattern = '{}'\n"
    (tmp_path / "site.toml").write_text(entry.format("HIP out of"))
    assert (
        diagnosis.scan(["HIP out of memory"], diagnosis.signatures(Settings(signatures="site.toml")))[0].cause
        == "lustre"
    )
    (tmp_path / "site.toml").write_text(entry.format("("))
    assert diagnosis.signatures(Settings(signatures="site.toml")) == KNOWN
    assert "site.toml: signature 1" in capsys.readouterr().err


def test_scanning_a_huge_log_is_bounded(tmp_path):
    with open(tmp_path / "log", "wb") as log:
        log.write(b"an earlier run: No HIP GPUs are available\n")
        start = log.tell()
        log.seek(10 << 30)
        log.write(b"\nHIP out of memory\n")
    tracemalloc.start()
    found = diagnosis.scan(diagnosis.excerpts(str(tmp_path / "log"), start), KNOWN)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [finding.cause for finding in found] == ["gpu-oom"] and peak < 32 << 20
