"""An installed package that chooses GPUs by CUDA's mask: a launcher, and a plugin for pytest-xdist."""

import os
import subprocess
import sys

MASK = "CUDA_VISIBLE_DEVICES"


def main():
    if sys.argv[1] == "--count":
        print(len(os.environ[MASK].split(",")))
        return
    for rank in range(int(os.environ["SLURM_GPUS_ON_NODE"])):
        subprocess.run([*sys.argv[1:], f"worker {rank}"], env=os.environ | {MASK: str(rank)}, check=True)


def pytest_configure():
    if worker := os.environ.get("PYTEST_XDIST_WORKER"):
        os.environ[MASK] = worker.removeprefix("gw")
        subprocess.run(f"gpus {worker} >{worker}.log", shell=True, check=True)
