"""A verdict names the right thing, and gives a person something to act on."""

import re

import pytest

from tests.rig.cluster import GATE
from tests.variants import thorough
from tests.waiting import until


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--gpus 9", "Requested node configuration is not available"),
        thorough("--mem 900G", "Memory specification can not be satisfied"),
        thorough("--gpus mi300:1", "Requested node configuration is not available"),
        thorough("-p interconnect", "invalid partition specified: interconnect"),
        thorough("-p temporary-timeout", "invalid partition specified"),
    ],
)
def test_a_rejection_is_125_in_the_schedulers_words(cluster, flags, says):
    done = cluster.run(f"aicrun submit {flags} -- true")
    assert done.returncode == 125 and says in done.stderr and "submitted job" not in done.stderr, done.stderr
    cluster.assert_nothing_left()


def test_a_rejected_heterogeneous_job(cluster):
    cluster.write("job.sh", "#!/bin/sh\n#SBATCH --gpus 1\n#SBATCH hetjob\n#SBATCH --gres=gpu:9\ntrue")
    done = cluster.run("aicrun submit -- job.sh")
    assert done.returncode == 125 and "rejected the job" in done.stderr, done.stderr


@pytest.mark.parametrize("end", ["exit 1", thorough("exit 0"), thorough("echo 0; exit 1")])
def test_all_that_a_sites_wrapper_says_is_shown(cluster, end):
    wrapper = cluster.wrap(
        "sbatch", f"echo Ask for an account; seq 2000 >&2; echo 'cannot connect to your budget' >&2; {end}"
    )
    done = cluster.run(f"{wrapper} aicrun submit -- true")
    assert done.returncode == 125 and all(part in done.stderr for part in ("an account", " 1\n", "your budget"))


def test_a_rejection_whose_reply_is_lost(cluster):
    lossy = cluster.wrap("sbatch", '$real "$@" 2>&-; echo "Socket timed out on send/recv operation" >&2; exit 1')
    done = cluster.run(f"{lossy} aicrun submit --gres=gpu:9 -- true")
    assert done.returncode == 125 and "the scheduler rejected the job" in done.stderr, done.stderr


def test_a_script_may_fall_back_after_a_rejection(cluster):
    done = cluster.run(
        "aicrun run --ignore-job-failures -- sh -c 'sbatch --gres=gpu:9 --wrap true || sbatch --wrap true'"
    )
    assert done.returncode == 0 and "That does not count" in done.stderr, done.stderr


def test_a_job_that_cannot_start_as_it_stands_is_named(cluster):
    run = cluster.spawn("exec aicrun submit -c 64 -- true")
    run.await_output(r"warning: job \d+ cannot start as it stands: .* \(PartitionConfig\)")


def test_the_folder_of_a_log_is_made_or_named(cluster):
    assert cluster.sh("aicrun submit -o new/folder/x.out -- echo hello") == "hello\n"
    said = cluster.run("aicrun submit -o /missing/x.out -- true").stderr
    assert said.index("/missing, the folder of the job's log, does not exist") < said.index("submitted job")


@pytest.mark.parametrize(
    "line",
    ["run {} -- sbatch --wrap", thorough("run {} -- sbatch --wait --wrap"), thorough("submit {} -o out -- sh -c")],
)
def test_a_failed_jobs_last_lines_are_shown_and_its_log_stays(cluster, line):
    repo, _ = cluster.repository({"file": ""})
    done = cluster.run(f"aicrun {line.format(f'--repo {repo}')} 'echo w''hy; exit 3'")
    assert done.returncode == 3 and "why\n" in done.stdout + done.stderr
    assert "submit" in line or re.search(r"job \d+ exited 3", done.stderr)
    logs = re.findall(r"log: (\S+)", done.stderr)
    assert all(cluster.path(log).exists() for log in logs) and "why\n" in map(cluster.read, logs), done.stderr


def test_no_log_is_named_for_a_job_that_never_had_one(cluster):
    done = cluster.run("aicrun submit --hold --queue-timeout 1 -- true")
    assert done.returncode == 124 and "log:" not in done.stderr


@pytest.mark.parametrize(
    "line",
    [
        "submit -N2 --gres=gpu:1 -- srun",
        thorough("submit -N2 --gres=gpu:1 -- srun -K"),
        thorough("run -- srun -N2 --gres=gpu:1"),
    ],
)
def test_the_node_of_the_rank_that_failed_is_named(cluster, line):
    cluster.neighbour()
    linger = "sleep 300" if "-K" in line else "true"
    done = cluster.run(f"aicrun {line} sh -c '[ $(hostname) = node2 ] && exit 3; {linger}'")
    place = f"node node2, GPUs {cluster.gpus(0, 1)[0]}"
    assert done.returncode and re.search(rf"job \d{{1,6}}\b.*, {place}\n[^\n]*\n?$", done.stderr), done.stderr


def test_a_job_that_was_killed_outright_had_its_gpu(cluster):
    run = cluster.spawn("exec aicrun submit --gpus 1 -- sh -c 'echo started; sleep 300'")
    run.await_output("started\n")
    cluster.kill_at_once("main.. _job")
    assert run.wait() and f"GPUs {cluster.gpus(0, 1)[0]}" in run.stderr


@pytest.mark.parametrize("line", ["sbatch -w node2 --wrap", thorough("srun -w node2 sh -c")])
def test_the_status_of_a_run_names_its_job_and_node(cluster, line):
    run = cluster.spawn(f"exec aicrun run -- {line} 'touch up; {GATE}'")
    until(cluster.path("up").exists)
    [status] = cluster.json(f"aicrun status --json {run.key}")["runs"]
    assert (status["jobs"], status["node"]) == (cluster.jobs(), "node2")


@pytest.mark.cluster(slurm_extra="MinJobAge=3")
def test_an_array_passes_though_the_controller_forgets_its_first_task_before_the_last_ends(cluster):
    cluster.write(
        "task.sh",
        """
        #!/bin/sh
        if [ $SLURM_ARRAY_TASK_ID = 1 ]; then until [ -e second ]; do sleep 0.05; done; sleep 2; echo $SLURM_JOB_ID >first; exit; fi
        touch second
        until [ -s first ] && ! scontrol show job $(cat first) >/dev/null 2>&1; do sleep 0.2; done
    """,
    )
    done = cluster.run("aicrun submit -a 1-2 -- ./task.sh")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "name", [thorough("x\\n   JobState=COMPLETED Reason=None"), "x\\nJobId=1 JobName=y\\n   JobState=COMPLETED"]
)
def test_a_line_break_in_a_jobs_name_forges_no_state(cluster, name):
    refused = cluster.run(f"aicrun submit -J $'{name}' -- true")
    assert refused.returncode == 125 and "line break" in refused.stderr
    done = cluster.run(f"aicrun run -- sbatch -J $'{name}' --wrap 'sleep 2; exit 3'")
    assert done.returncode == 3, done.stderr
