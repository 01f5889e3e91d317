"""What the differential suite cannot compare: faults, other command lines, and the differences of some set-ups."""

import json
import re

import pytest

from tests.rig.cluster import GATE, STUBBORN
from tests.variants import thorough
from tests.waiting import until

SAVING = "trap 'echo saving; {}; echo saved; exit 0' TERM; echo started; while :; do sleep 0.05; done"


def test_a_job_with_its_own_comment_is_found_though_the_reply_is_lost(cluster):
    path = cluster.wrap("sbatch", '$real "$@" >/dev/null; echo "Socket timed out on send/recv" >&2; exit 1')
    done = cluster.run(f"{path} aicrun submit --comment 'a  b' -- sh -c 'squeue -h -o %k; exit 3'")
    assert (done.returncode, done.stdout) == (3, "a  b\n")


@pytest.mark.parametrize("program", [thorough("srun"), "salloc"])
def test_a_job_without_a_script_gets_its_comment_back_and_stays_ours(cluster, program):
    cluster.write("app", "#!/bin/sh\nsqueue -h -o '%j|%k|'; exec sleep 300")
    run = cluster.spawn(f"exec aicrun run -- {program} --hold --comment 'a  b' ./app")
    job = until(lambda: cluster.sh("squeue -h -o %A").strip())
    submissions = cluster.path(f"{cluster.state}/runs/{run.key}/jobs")
    until(lambda: any(json.loads(path.read_text())["job"]["id"] == job for path in submissions.glob("[!.]*")))
    cluster.sh(f"scontrol release {job}")
    assert run.await_output(r"(.*)\|\n")[1] == "app|a  b"
    cluster.kill_at_once(rf"^\S*/{program} ")
    run.wait()
    cluster.assert_nothing_left()


def test_a_batch_script_obeys_the_variables_that_sbatch_would(cluster):
    cluster.write("job.sh", "#!/bin/sh\n#SBATCH --array=7 -J other\necho task $SLURM_ARRAY_TASK_ID")
    done = cluster.run("SBATCH_ARRAY_INX=1-2 SBATCH_JOB_NAME=mine SBATCH_OUTPUT=%x-%a.txt aicrun submit -- job.sh")
    assert sorted(done.stdout.splitlines()) == ["task 1", "task 2"] and "ignoring" not in done.stderr
    assert cluster.read("mine-2.txt") == "task 2\n"


def test_the_ranks_output_reaches_the_file_that_was_asked_for(cluster):
    done = cluster.run("aicrun submit -N2 --per-node -J ranks -o %x-%j.log -- echo ran")
    assert (done.returncode, sorted(done.stdout.splitlines())) == (0, ["node1: ran", "node2: ran"]), done.stderr
    assert cluster.sh("sort ranks-[0-9]*.log") == "node1: ran\nnode2: ran\n"


def test_variables_that_steer_sbatch_are_obeyed_or_named(cluster):
    variables = "SBATCH_ARRAY_INX=1-2 SBATCH_JOB_NAME=mine SBATCH_TIMELIMIT=7 SBATCH_OUTPUT=%x-%a.txt"
    cluster.write("job.sh", "#!/bin/sh\nsqueue -h -j $SLURM_JOB_ID -o %l | head -1")
    done = cluster.run(f"{variables} aicrun submit -- ./job.sh")
    assert done.stdout == "7:00\n" and "ignoring SBATCH_ARRAY_INX, SBATCH_JOB_NAME, SBATCH_OUTPUT," in done.stderr
    cluster.sh(f"{variables} aicrun run -- sbatch job.sh")
    assert cluster.read("mine-1.txt") == cluster.read("mine-2.txt") == "7:00\n"


@pytest.mark.parametrize("typed", [thorough("job.sh"), thorough("./job.sh"), "sub/../job.sh"])
def test_the_job_learns_its_command_as_slurm_would_tell_it(cluster, typed):
    cluster.write("sub/empty", "")
    cluster.write(
        "job.sh", "#!/bin/sh\n#SBATCH -o out --open-mode=append\nscontrol show job $SLURM_JOB_ID | grep Command="
    )
    cluster.sh(f"aicrun submit -- {typed}; aicrun run -- sbatch {typed}; sbatch {typed}")
    until(lambda: cluster.read("out").count("\n") == 3)
    assert len(set(cluster.read("out").splitlines())) == 1


def test_the_default_log_is_kept_out_of_where_it_does_not_belong(cluster):
    cluster.write("plain.sh", "#!/bin/sh\necho hello")
    repo, _ = cluster.repository({"job.sh": "#!/bin/sh\n#SBATCH -n1\ngit status --short; echo hello"})
    cluster.mount("local")
    for line in ("-- ./plain.sh", f"--repo {repo} -- ./job.sh", f"-D local -- {repo}/job.sh", f"-D / -- {repo}/job.sh"):
        assert cluster.sh(f"aicrun submit {line}").endswith("hello\n")
    assert cluster.sh(f"find . -name 'slurm-*'; aicrun submit --repo {repo} -- ./job.sh") == "hello\n"


def test_tasks_that_no_node_can_hold_are_spread(cluster):
    assert cluster.sh("aicrun submit -n9 --gpus 9 -- printenv SLURM_NNODES") == "2\n"
    assert cluster.run("aicrun submit --gpus 9 -- true").returncode == 125


def test_a_cancel_of_the_run_starts_the_grace_after_an_early_term(cluster):
    run = cluster.spawn(f'exec aicrun submit --grace 0 -- bash -c "{SAVING.format(GATE)}"')
    run.await_output("started")
    cluster.sh(f"scancel --batch --signal=TERM {run.job}")
    run.await_output("saving")
    cluster.sh(f"aicrun cleanup --run {run.key}")
    assert run.wait() == 143 and "saved" not in run.stdout
    cluster.assert_nothing_left()


@pytest.mark.thorough
@pytest.mark.cluster(
    slurm_extra="PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\nPartitionName=low Nodes=node1 PriorityTier=0 GraceTime=300"
)
def test_a_preempted_task_has_the_sites_grace_time_to_save(cluster):
    cluster.write("train", f"#!/bin/bash\n{SAVING.format('touch got; ' + GATE)}")
    run = cluster.spawn("exec aicrun submit --grace 0 -p low --gres=gpu:8 -- srun ./train")
    run.await_output("started")
    cluster.sbatch("true", "-w node1 --gres=gpu:8", "other")
    until(cluster.path("got").exists)
    cluster.in_job("true", "-w node2")  # time enough for a grace of 0
    cluster.write("go", "")
    assert run.wait() == 0 and "saved" in run.stdout


def test_a_job_that_saves_after_scancel_has_not_passed_and_is_not_held_against_its_node(cluster):
    for ending in ("true", "exit 3"):
        run = cluster.spawn(f'exec aicrun submit --gpus 1 -- bash -c "{SAVING.format(ending)}"')
        run.await_output("started")
        cluster.sh(f"scancel {run.job}")
        assert run.wait() == 143
    assert not list(cluster.path(f"{cluster.state}/history").rglob("*.json"))


@pytest.mark.parametrize(("options", "code"), [("", 143), ("--signal=TERM", 0)])
def test_a_task_that_saves_has_passed_only_if_its_job_goes_on(cluster, options, code):
    run = cluster.spawn(f'exec aicrun run -- srun bash -c "{SAVING.format("true")}"')
    run.await_output("started")
    cluster.sh(f"scancel {options} {cluster.jobs()[0]}")
    assert run.wait() == code


def test_without_a_guard_term_starts_the_grace(cluster):
    run = cluster.spawn(f"AICRUN_GUARD=0 exec aicrun submit --grace 0 -- docker run --rm rig/busybox {STUBBORN}")
    run.await_output("started")
    cluster.sh(f"scancel {run.job}")
    assert run.wait() == 143
    cluster.assert_nothing_left()


@pytest.mark.parametrize(
    ("program", "arguments"), [("docker", "ps"), thorough("docker", "rm -f x"), thorough("squeue", "-o %o")]
)
def test_a_shim_passes_on_the_whole_environment(cluster, program, arguments):
    path = cluster.wrap(program, '[ "$*" != "$WANTED" ] || { module; exit; }')
    function = "module() { echo loaded; }; export -f module"
    line = f"{function}; {path} WANTED='{arguments}' aicrun submit -- bash -c '{program} {arguments}'"
    assert re.fullmatch("loaded\n", cluster.sh(line))


def test_a_step_that_names_its_log_begins_it_anew(cluster):
    cluster.sh("aicrun submit -- sh -c 'srun -o step.log echo first; srun -o step.log echo second'")
    assert cluster.read("step.log") == "second\n"
