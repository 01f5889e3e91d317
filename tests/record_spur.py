"""Records what a real SPUR answers, for the tests that run without one.

AICRUN_TEST_SPUR=FOLDER python -m tests.record_spur
"""

import json
import os
from pathlib import Path

from tests.rig.cluster import Cluster
from tests.waiting import until

GET_JOB = """
import grpc, json, sys
call = grpc.insecure_channel("127.0.0.1:6817").unary_unary("/slurm.SlurmController/GetJob")
try:
    print(json.dumps({"reply": call(bytes([8, int(sys.argv[1])])).hex()}))
except grpc.RpcError as error:
    print(json.dumps({"status": error.code().name, "message": error.details()}))
"""
JOBS = {  # in this order, since each takes the GPUs that the earlier ones left
    "same-on-two-nodes": ("-N2 --gpus-per-node 1", "sleep 300", "RUNNING"),
    "two-gpus": ("-w node1 --gpus 2 --comment aicrun-0123456789abcdef", "sleep 300", "RUNNING"),
    "differs-by-node": ("-N2 --gpus-per-node 2", "sleep 300", "RUNNING"),
    "no-gpu": ("-w node1", "sleep 300", "RUNNING"),
    "pending": ("--hold", "true", "PENDING"),
    "completed": ("", "true", "COMPLETED"),
    "failed": ("", "exit 3", "FAILED"),
    "cancelled": ("--hold", "true", "CANCELLED"),
}


def main():
    cluster = Cluster(spur=os.environ["AICRUN_TEST_SPUR"])

    def output(line):
        done = cluster.run(line)
        return [done.returncode, done.stdout, done.stderr]

    def get_job(job_id):
        return cluster.json(f"/run/rig/venv/bin/python get_job.py {job_id}")

    try:
        cluster.write("get_job.py", GET_JOB)
        jobs, finished = {}, []
        for name, (options, script, state) in JOBS.items():
            job = cluster.sbatch(script, f"-J {name} {options}")
            if state == "CANCELLED":
                cluster.sh(f"scancel {job.id}")
            until(lambda job=job, state=state: job.state == state)
            jobs[name] = {"id": job.id, "GetJob": get_job(job.id), "scontrol": output(f"scontrol show job {job.id}")}
            if state == "RUNNING" and name != "two-gpus":  # a node has few CPUs, so each makes room for the next
                finished.append(job.id)
            if name != "same-on-two-nodes" and finished:
                cluster.sh(f"scancel {' '.join(finished)}")
                finished.clear()
        jobs["unknown"] = {"id": "99", "GetJob": get_job(99), "scontrol": output("scontrol show job 99")}
        recorded = {
            "version": output("sbatch --version"),
            "jobs": jobs,
            "squeue": output("squeue -h -t all -u ci -o '%A %j %k'"),
            "scancel of an unknown job": output("scancel 99"),
            "sbatch": output("sbatch --parsable --hold --wrap true"),
            "sbatch --wait": output("sbatch --wait --wrap true"),
            "no controller": output("SPUR_CONTROLLER_ADDR=http://127.0.0.1:9 sbatch --wrap true"),
        }
        Path(__file__).with_name("fixtures").joinpath("spur.json").write_text(json.dumps(recorded, indent=1) + "\n")
        cluster.reset()
    finally:
        cluster.down()


if __name__ == "__main__":
    main()
