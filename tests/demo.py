"""`make demo`: two jobs on one node of the test cluster, then a cancel."""

from tests.rig.cluster import Cluster, seen
from tests.waiting import until

JOB = """
    #!/bin/sh
    aicrun exec -- docker run --device /dev/kfd --device /dev/dri rig/rocm \\
        sh -c 'trap "" TERM; hsa-agents; sleep 1000'
"""


def show(cluster):
    def type_in(line):
        output = cluster.sh(line)
        print(f"$ {line}\n{output}", end="", flush=True)
        return output

    cluster.write("job.sh", JOB)
    type_in("cat job.sh")
    jobs = [type_in(f"sbatch --gpus {count} -w node1 job.sh").split()[-1] for count in (3, 2)]
    until(lambda: [len(seen(cluster.read(f"slurm-{job}.out"))) for job in jobs] == [3, 2])
    assert len({gpu for job in jobs for gpu in seen(type_in(f"cat slurm-{job}.out"))}) == 5
    listing = """docker ps --filter label=aicrun.exec --format 'job {{.Label "aicrun.job"}}: {{.Status}}'"""
    type_in(listing)
    type_in(f"scancel --full --signal KILL {' '.join(jobs)}")
    cluster.assert_nothing_left()
    type_in("squeue -h; docker ps -aq")
    print("# nothing is left")


if __name__ == "__main__":
    demo = Cluster()
    try:
        show(demo)
    finally:
        demo.down()
