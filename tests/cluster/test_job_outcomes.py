"""A job that failed fails the run, unless the script cancelled it or it was never to run.

The rule's tables are in tests/unit/test_outcomes.py. Here it meets a real scheduler.
"""

import re

import pytest

from tests.rig.cluster import GATE
from tests.variants import thorough

SUBMIT = "sbatch --parsable"
AWAIT = 'ended() { while squeue -h -j $1 -o %T | grep -q .; do sleep 0.05; done; }; up() { until [ -e "$1" ]; do sleep 0.05; done; }'


def run(cluster, script, flags="", before=""):
    cluster.write("ci.sh", f"#!/bin/sh\n{AWAIT}\n{script}\n")
    return cluster.run(f"{before} aicrun run {flags} -- ./ci.sh")


def test_a_job_that_ends_during_the_scancel_of_another_counts(cluster):
    slow = cluster.wrap(
        "scancel",
        "if [ $1 = --name=spare ]; then $real $(cat job); while squeue -h -j $(cat job) | grep -q .; do sleep 0.05; done; fi",
    )
    script = f"{SUBMIT} --wrap 'touch up; {GATE}; exit 3' >job; sbatch -J spare --wrap 'sleep 300'; up up; scancel --name=spare"
    assert run(cluster, script, before=slow).returncode == 143


def test_the_script_may_cancel_single_tasks(cluster):
    script = f"""j=$({SUBMIT} -a 1-4%2 --wrap 'touch up$SLURM_ARRAY_TASK_ID; {GATE}')
        up up1; up up2; scancel ${{j}}_3; scancel ${{j}}_1; touch go"""
    done = run(cluster, script)
    assert done.returncode == 0, done.stderr


def test_a_server_that_the_script_ends_has_not_failed_and_the_reason_is_given(cluster):
    done = run(cluster, f"j=$({SUBMIT} --wrap 'touch up; sleep 300'); up up; scancel $j")
    assert done.returncode == 0 and "does not count: the script has cancelled it" in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("narrowing", "code"), [("-w node2", 143), thorough("--wckey none", 143), ("-w node1 -u ci", 0)]
)
def test_a_signal_excuses_only_the_jobs_that_its_filters_select(cluster, narrowing, code):
    job = f"{SUBMIT} -J server -w node1 --wrap 'touch up; {GATE}; exit 143'"
    done = run(cluster, f"{job}; up up; scancel -b -s TERM -n server {narrowing}; touch go")
    assert done.returncode == code, done.stderr


@pytest.mark.parametrize("flag", ["", thorough("--kill-on-invalid-dep=yes")])
def test_a_job_that_never_ran_because_another_failed_is_no_pass(cluster, flag):
    (foreign := cluster.sbatch("exit 1")).wait()
    done = run(cluster, f"sbatch {flag} -d afterok:{foreign.id} --wrap true")
    assert done.returncode == 125 and "depends on one that did not end as required" in done.stderr, done.stderr


def test_chains_behind_the_branch_that_is_not_taken(cluster):
    script = f"""first=$({SUBMIT} --wrap true)
        for kind in afterok afternotok; do j=$({SUBMIT} -d $kind:$first --wrap true); sbatch -d afterok:$j --wrap true; done"""
    done = run(cluster, script)
    assert done.returncode == 0, done.stderr
    cluster.assert_nothing_left()


def codes_of(cluster, scripts, start="aicrun run"):
    """Run each script as a run of its own, all at once. Return the exit code and the messages of each."""
    runs = {}
    for number, script in enumerate(scripts):
        cluster.write(f"{number}/ci.sh", f"#!/bin/bash\n{AWAIT}\n{script}\n")
        runs[script] = cluster.spawn(f"cd {number}; {start} -- ./ci.sh")
    return {script: run.wait() for script, run in runs.items()}, {script: run.stderr for script, run in runs.items()}


@pytest.mark.thorough
def test_a_failure_that_the_script_has_swallowed_fails_the_run(cluster):
    expected = {
        "srun false | tee log": 1,
        "sbatch --wait --wrap 'exit 3' | tee log": 3,
        "srun sh -c 'exit 4'; echo": 4,
        "salloc sh -c 'exit 5' || true": 5,
        "srun sh -c 'scancel $SLURM_JOB_ID; sleep 300'; true": 143,
        "sbatch --wrap \"sbatch --wait --wrap 'exit 6'; true\"": 6,
        "j=$(salloc --no-shell 2>&1 | grep -om1 '[0-9]*$'); srun --jobid $j sh -c 'exit 7' | cat; scancel $j": 7,
        "aicrun submit -- sh -c 'exit 8' | tee log": 8,
    }
    codes, said = codes_of(cluster, expected)
    assert codes == expected, said
    assert re.search(r"--ignore-job-failures\n(.*\n)*aicrun: job \d+ exited 1", said["srun false | tee log"]), said
    cluster.assert_nothing_left()


def test_a_rejected_submission_fails_the_run_whatever_follows(cluster):
    scripts = [
        "sbatch --gres=gpu:9 --wrap true & (sleep 1; sbatch --wrap true) &",
        "sbatch -p nowhere --wrap true || sbatch --wrap true",
        "sbatch missing.sh | tee log",
        "srun -p nowhere true; true",
        "salloc --gres=gpu:9 true; true",
    ]
    codes, said = codes_of(cluster, scripts)
    assert codes == dict.fromkeys(scripts, 125), said


def test_the_script_cancels_an_srun_by_scancel_or_kill_but_not_by_timeout(cluster):
    server = "srun sh -c 'echo $SLURM_JOB_ID >id; touch up; sleep 300'"
    expected = {
        f"{server} & up up; scancel $(cat id); wait": 0,
        f"{server} & up up; kill $!; wait": 0,
        f"timeout 300 {server} & up up; kill -ALRM $!; wait": 137,
        "sbatch --test-only --gres=gpu:9 --wrap true; sbatch --wrap 'srun false; true'": 0,
    }
    codes, said = codes_of(cluster, expected)
    assert codes == expected, said
    cluster.assert_nothing_left()


def test_the_rule_holds_for_the_jobs_of_submit_and_those_that_jobs_send_past_the_shims(cluster):
    real = cluster.sh("command -v sbatch").strip()
    expected = {
        "sbatch --wait --wrap 'exit 3' | tee log": 3,
        "sbatch missing.sh; true": 125,
        f"{real} --wrap 'exit 4'": 4,
        f"sbatch --wrap \"{real} --wrap 'exit 5'\"": 5,
        f"scancel $({real} --parsable --hold --wrap true); srun false; perl -e sleep &": 0,
    }
    codes, said = codes_of(cluster, expected, "aicrun submit")
    assert codes == expected, said


def test_a_step_waits_for_its_own_jobs_and_fails_with_them(cluster):
    step = f"aicrun step --in {cluster.sh('aicrun alloc').strip()}"
    done = cluster.run(f"{step} -- sbatch --wrap \"sbatch --wrap 'exit 3'\"")
    assert done.returncode == 3 and re.search(r"job \d+ exited 3", done.stderr), done.stderr
    assert cluster.run(f"{step} --timeout 2 -- sbatch --hold --wrap true").returncode == 124
    cluster.sh(f"{step} -- sbatch --wrap 'touch ran'; test -e ran")


def test_a_job_counts_if_only_the_sbatch_that_waited_for_it_failed(cluster):
    losing = cluster.wrap("sbatch", '[[ $1 == --wait ]] && { $real "${@:2}"; exit 1; }')
    assert run(cluster, f"sbatch --wait --wrap '{GATE}; exit 3'; touch go", before=losing).returncode == 3


@pytest.mark.parametrize(
    "line",
    [
        "(sleep 2; sbatch --wrap 'exit 3') &",
        thorough("(sleep 2; srun sh -c 'exit 3') &"),
        thorough("sbatch --wait --wrap 'sleep 1; exit 3' &"),
        thorough("setsid python3 -c \"import os, time; time.sleep(2); os.system('sbatch --wrap exit\\ 3')\" &"),
    ],
)
def test_a_submission_from_the_background_is_not_missed(cluster, line):
    assert run(cluster, line).returncode == 3


def test_a_run_that_ends_what_might_still_submit_does_not_pass(cluster):
    late = "(sleep 12; sbatch --wrap 'exit 3') &"
    expected = {
        late: 125,
        "perl -e sleep &": 125,
        "aicrun submit --detach -- sleep 300": 125,
        "sleep 300 & tail -F log 2>&- & ssh-agent": 0,
    }
    codes, said = codes_of(cluster, expected, "AICRUN_BACKGROUND_WAIT=1 aicrun run --ignore-job-failures")
    assert codes == expected, said
    assert re.search(r"ci.sh \(process \d+\)\n.*`wait`", said[late]), said
    cluster.assert_nothing_left()


def test_a_driver_can_have_the_last_word(cluster):
    driver = (
        "import submitit\nexecutor = submitit.SlurmExecutor('jobs')\nassert executor.submit(int, 'x').exception()\n"
    )
    cluster.write("driver.py", driver)
    line = "/run/rig/venv/bin/python driver.py"
    assert run(cluster, line).returncode == 1
    done = run(cluster, line, "--ignore-job-failures")
    assert done.returncode == 0 and "That does not count: --ignore-job-failures" in done.stderr, done.stderr
    assert run(cluster, "sbatch --wrap 'sleep 1; touch ran'", "--ignore-job-failures").returncode == 0
    assert cluster.path("ran").exists() and run(cluster, "exit 4", "--ignore-job-failures").returncode == 4


def test_a_job_that_cancels_its_own_array_has_given_up(cluster):
    done = run(cluster, "sbatch -a 1-3%1 --wrap 'trap \"\" TERM; scancel $SLURM_ARRAY_JOB_ID; exit 3'")
    assert done.returncode == 143, done.stderr


def test_a_cancel_that_the_script_has_swallowed_and_further_failures_are_named(cluster):
    waiting = f"sbatch --wait --wrap '{cluster.sh('command -v scancel').strip()} $SLURM_JOB_ID; sleep 300' | tee log"
    done = run(cluster, f"{waiting}; sbatch --wrap 'exit 3'; sbatch --wrap 'exit 4'")
    assert all(words in done.stderr for words in ("somebody cancelled", "exited 3", "exited 4")), done.stderr


@pytest.mark.thorough
def test_the_process_that_rootless_podman_keeps_is_no_work_in_the_background(cluster):
    cluster.sh("podman system migrate")  # this ends the one of an earlier test
    cluster.sh("AICRUN_BACKGROUND_WAIT=1 aicrun run -- podman unshare true")
