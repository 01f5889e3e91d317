"""`aicrun run`: existing scripts work unchanged, and their jobs are owned."""

import re

import pytest

from tests.rig.cluster import GPU_FLAGS, STUBBORN, seen
from tests.variants import thorough
from tests.waiting import until

pytestmark = pytest.mark.also_on_nfs
LIST = f"docker run --rm {GPU_FLAGS} rig/rocm hsa-agents"
TWO = "--gres=gpu:2 -w node1"


@pytest.mark.parametrize(
    ("line", "prints"),
    [
        ("sbatch job.sh 'an argument'", r"Submitted batch job \d+\n"),
        thorough("sbatch --parsable <job.sh", r"\d+\n"),
        thorough(f"sbatch -Q {TWO} -o out --wrap '{LIST}'", ""),
        thorough("sbatch --wait job.sh", r"Submitted batch job \d+\n"),
        (f"srun -Q {TWO} {LIST} >out", ""),
        thorough(f"salloc -Q {TWO} srun sh -c '{LIST}' >out", ""),
    ],
)
def test_every_way_to_get_a_job_is_fenced_and_prints_what_it_always_did(cluster, line, prints):
    cluster.neighbour()
    cluster.write("job.sh", f"#!/bin/bash\n#SBATCH {TWO}\n#SBATCH -o out\n{LIST}\n", mode=0o644)
    cluster.write("Makefile", f"test:\n\t@{line}\n")
    assert re.fullmatch(prints, cluster.sh("aicrun run -- make -s test"))
    assert seen(cluster.read("out")) == cluster.gpus(3, 2)
    cluster.assert_nothing_left()


def test_a_job_keeps_its_name_comment_and_arguments(cluster):
    cluster.write("job.sh", '#!/bin/sh\n#SBATCH --comment="my words"\necho "$1"; squeue -h -j $SLURM_JOB_ID -o "%j|%k"')
    cluster.sh("aicrun run -- sbatch -o %x.out job.sh 'a b'")
    assert cluster.read("job.sh.out") == "a b\njob.sh|my words\n"


def test_streams_stay_apart_and_stdin_arrives(cluster):
    done = cluster.run("echo in | aicrun run -- sh -c 'cat; echo err >/dev/stderr; echo err2 >/dev/stderr'")
    assert done.stdout == "in\n" and done.stderr.endswith("err\nerr2\n")


def test_a_job_that_fails_after_the_command_passed_fails_the_run(cluster):
    done = cluster.run("aicrun run -- sh -c \"sbatch --wrap true; sbatch -o bad.out --wrap 'sleep 1; exit 6'\"")
    assert done.returncode == 6 and f"log: {cluster.cwd}/bad.out" in done.stderr


def test_a_background_srun_is_waited_for(cluster):
    cluster.write("ci.sh", "#!/bin/sh\nsrun sh -c 'touch up; sleep 1; exit 8' &\nuntil [ -e up ]; do sleep 0.05; done")
    assert cluster.run("aicrun run -- ./ci.sh").returncode == 8


def test_sbatch_wait_cannot_hide_a_cancel_while_pending(cluster):
    run = cluster.spawn("exec aicrun run -- sbatch --wait --hold --wrap true")
    cluster.sh(f"scancel {until(cluster.jobs)[0]}")
    assert run.wait() == 143


@pytest.mark.thorough
def test_a_script_that_handles_failures_can_say_so(cluster):
    cluster.write(
        "ci.sh",
        "#!/bin/sh\nsrun false; sbatch --wait --wrap false; sbatch -p nowhere --wrap true\nscancel $(sbatch --parsable --wrap 'sleep 300')",
    )
    cluster.sh("aicrun run --ignore-job-failures -- ./ci.sh")


def test_a_failed_command_takes_its_jobs_along(cluster):
    assert (
        cluster.run("aicrun run -- sh -c \"sbatch --wrap 'sleep 300'; sbatch --hold --wrap true; exit 2\"").returncode
        == 2
    )
    assert cluster.jobs() == []


@pytest.mark.parametrize("signal", [thorough("TERM"), "KILL"])
def test_a_cancel_ends_the_poller_and_every_job(cluster, signal):
    cluster.neighbour(container=True)
    cluster.write("job.sh", f"#!/bin/sh\ndocker run rig/busybox {STUBBORN}")
    cluster.write(
        "ci.sh", "#!/bin/sh\nsbatch -o out job.sh; salloc --no-shell; srun sleep 300 &\nsetsid tail -F out &\nwait"
    )
    run = cluster.spawn("exec aicrun run --grace 1 -- ./ci.sh")
    run.await_output("started\n")
    until(lambda: len(cluster.jobs()) == 3)
    run.signal(signal)
    cluster.assert_nothing_left()


def test_the_timeout_covers_the_wait_for_jobs(cluster):
    assert cluster.run("aicrun run --timeout 2 -- sbatch --hold --wrap true").returncode == 124
    assert cluster.jobs() == []


def test_a_container_on_the_head_node_gets_no_gpu(cluster):
    done = cluster.run(f"aicrun run -- sh -c '{LIST}'")
    assert done.returncode == 125 and "has no GPUs on head" in done.stderr


def test_a_bare_exec_leaves_the_job_that_it_submitted_unless_told(cluster):
    output = cluster.in_job("aicrun exec -- sbatch --hold --wrap true")
    assert len(cluster.jobs()) == 1
    cluster.sh(re.search(r"`(aicrun cleanup --run \S+)`", output)[1])
    assert cluster.jobs() == []


@pytest.mark.parametrize("line", ["srun sh -c 'exit 3' &", "sbatch --wrap 'exit 3' &"])
def test_a_submission_that_has_barely_begun_is_waited_for(cluster, line):
    assert cluster.run(f'aicrun run -- sh -c "{line}"').returncode == 3


def test_a_signal_to_a_job_does_not_excuse_it(cluster):
    script = "j=$(sbatch --parsable --wrap 'touch up; sleep 2; exit 3'); until [ -e up ]; do sleep 0.05; done; scancel -b -s CONT $j"
    cluster.write("ci.sh", f"#!/bin/sh\n{script}")
    assert cluster.run("aicrun run -- ./ci.sh").returncode == 3


def test_a_server_cancelled_by_name_and_a_branch_not_taken_are_no_failures(cluster):
    script = "sbatch -J server --wrap 'sleep 300'; scancel -n server; sbatch -d afternotok:$(sbatch --parsable --wrap true) --wrap false"
    cluster.write("ci.sh", f"#!/bin/sh\n{script}")
    cluster.sh("aicrun run -- ./ci.sh")
    cluster.assert_nothing_left()


def test_in_ci_a_run_outlives_its_session(cluster):
    run = cluster.spawn(
        "GITHUB_RUN_ID=1 aicrun run -- sh -c 'echo started; until [ -e go ]; do sleep 0.05; done'; exit"
    )
    run.await_output("started\n")
    cluster.kill("KILL", *cluster.processes("_session"))
    run.await_output("a new one takes over")
    cluster.write("go", "")
    assert run.wait() == 0


def test_a_cancel_also_ends_a_nested_submit(cluster):
    repo, _ = cluster.repository({"file": ""})
    run = cluster.spawn(f"exec aicrun run --grace 1 -- aicrun submit --repo {repo} -- {STUBBORN}")
    run.await_output("started\n")
    run.signal("TERM")
    cluster.assert_nothing_left()
