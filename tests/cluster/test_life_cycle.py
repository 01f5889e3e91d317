"""What holds from one session, attempt or exec to the next."""

import json

import pytest

from tests.rig.runner import Runner
from tests.variants import thorough
from tests.waiting import until

GATED = "sh -c 'echo started; until [ -e go ]; do sleep 0.05; done'"


def kill_together(cluster, *pids):
    """Neither may see the other die."""
    cluster.kill("STOP", *pids), cluster.kill("KILL", *pids)


def backdate(cluster, key, seconds):
    """As if the run had begun that much earlier."""
    folder = cluster.path(f"{cluster.state}/runs/{key}")
    for path in [*folder.glob("attempt.json"), *folder.glob("jobs/[!.]*")]:
        fields = json.loads(path.read_text())
        fields |= {name: fields[name] - seconds for name in ("deadline", "filed") if fields.get(name)}
        path.write_text(json.dumps(fields))


def test_a_job_that_passes_with_nobody_watching_has_passed(cluster):
    run = cluster.spawn(f"exec aicrun submit -- {GATED}")
    run.await_output("started\n")
    kill_together(cluster, run.pid, *cluster.processes("_session"))
    cluster.write("go", "")
    until(lambda: not cluster.jobs())
    cluster.sh(f"aicrun cleanup --orphans; aicrun logs --exit-status {run.key}")


@pytest.mark.parametrize("line", ["run --timeout 1h", "submit --hold --queue-timeout 1h"])
def test_a_limit_does_not_begin_anew_with_the_next_session(cluster, line):
    key = cluster.sh(f"aicrun {line} --detach -- {GATED}").strip()
    kill_together(cluster, *cluster.processes("_session"))
    backdate(cluster, key, 3600)
    assert cluster.run(f"timeout 30 aicrun logs -f --exit-status {key} 2>said; grep -q timed-out said").returncode == 0
    cluster.assert_nothing_left()


def test_a_run_that_ended_in_time_is_not_timed_out_by_a_late_session(cluster):
    key = cluster.sh(f"aicrun run --timeout 1h --detach -- {GATED}").strip()
    kill_together(cluster, *cluster.processes("_session"))
    cluster.write("go", "")
    until(lambda: not cluster.processes())
    backdate(cluster, key, 3600)
    cluster.sh(f"aicrun logs -f --exit-status {key}")


def test_retries_are_counted_across_sessions(cluster):
    run = cluster.spawn(
        "exec aicrun submit --retries 1 -- sh -c 'echo attempt $SLURM_JOB_ID on $(hostname); sleep 300'"
    )
    cluster.afterwards("scontrol update nodename=node[1-2] state=resume || true")
    first = run.await_output(r"attempt (\d+) on (\w+)")
    cluster.sh(f"scontrol update nodename={first[2]} state=down reason=test", "root")
    second = run.await_output(rf"attempt (?!{first[1]})\d+ on (\w+)")
    cluster.kill("KILL", *cluster.processes("_session"))
    run.await_output("takes over")
    cluster.sh(f"scontrol update nodename={second[1]} state=down reason=test", "root")
    until(lambda: run.process.poll() is not None or run.stderr.count("retry 1 of 1") > 1)
    assert run.process.poll() == 75, run.stderr


@pytest.mark.thorough
def test_an_attempt_on_a_node_that_is_taken_for_lost_is_stopped_and_shares_no_worktree(cluster):
    script = "#!/bin/sh\necho attempt $$ on $(hostname) in $PWD\nuntil [ -e $1/go ]; do sleep 0.05; done"
    repo, _ = cluster.repository({"test.sh": script})
    run = cluster.spawn(f"exec aicrun submit --retries 1 --repo {repo} -- ./test.sh {cluster.cwd}")
    pid, node, tree = run.await_output(r"attempt (\d+) on (\w+) in (\S+)\n").groups()
    slurmd = f"$(cat /run/slurmd-{node}.pid)"
    resume = f"until sinfo -h -n {node} -o %T | grep -qx idle; do scontrol update nodename={node} state=resume; sleep 0.2; done"
    cluster.afterwards(f"kill -CONT {slurmd}; {resume}")
    cluster.sh(f"kill -STOP {slurmd}; scontrol update nodename={node} state=down reason=test", "root")
    assert run.await_output(rf"attempt (?!{pid})\d+ on \w+ in (\S+)\n")[1] != tree
    until(lambda: int(pid) not in cluster.processes())
    cluster.write("go", "")
    assert run.wait() == 0
    assert not list(cluster.path(f"{cluster.state}/worktrees").iterdir())


@pytest.mark.thorough
@pytest.mark.parametrize("next_one", ["aicrun exec -- true", "aicrun cleanup --orphans"])
def test_a_job_that_was_left_to_run_outlasts_the_removal_of_a_leftover(cluster, next_one):
    refusing = cluster.wrap("docker", f"[ $1 != ps ] || [ -e {cluster.cwd}/mended ] || exit 1")
    script = "docker run --rm rig/busybox true; sbatch --hold --parsable --wrap true >left"
    output = cluster.in_job(
        f"""
        {refusing} aicrun exec -- sh -c '{script}'
        touch mended; {next_one}
        """
    )
    assert "left to run" in output and "not everything could be cleaned up" in output
    assert cluster.jobs() == cluster.read("left").split()
    [run] = [run for run in cluster.json("aicrun status --json")["runs"] if run["command"][0] == "sh"]
    assert run["left"] == []
    cluster.sh(f"aicrun cleanup --run {run['key']}")
    assert cluster.jobs() == []


def test_it_also_outlasts_a_record_that_could_not_be_closed(cluster):
    unclose = "rm $record/closed.json; cp -r index/. $AICRUN_STATE_DIR/live"
    script = "sbatch --hold --parsable --wrap true >left; cp -r $AICRUN_STATE_DIR/live index; echo $AICRUN_RECORD"
    cluster.in_job(f"record=$(aicrun exec -- sh -c '{script}'); {unclose}; aicrun exec -- true; ls $record/closed.json")
    assert cluster.jobs() == cluster.read("left").split()


@pytest.mark.parametrize("inner", [thorough("exec"), "exec --dry-run"])
@pytest.mark.parametrize("outer", ["exec", thorough("submit --gpus 1")])
def test_a_nested_exec_has_the_settings_of_the_one_above(cluster, outer, inner):
    cluster.write("aicrun.toml", 'privileged = "refuse"')
    line = f"aicrun {outer} -- sh -c 'cd /; aicrun {inner} -- docker run --privileged rig/busybox true'"
    done = cluster.run(f"srun --gpus 1 {line}" if outer == "exec" else line)
    assert done.returncode == 125 and "setting refuses it" in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("inner", "grace"),
    [thorough("aicrun exec", 30), thorough("AICRUN_GRACE=7 aicrun exec", 7), ("aicrun exec --grace 8", 8)],
)
def test_its_own_flags_and_variables_come_first_and_a_time_limit_is_not_handed_down(cluster, inner, grace):
    cluster.write("aicrun.toml", "grace = 5")
    cluster.write("inner.sh", f"#!/bin/sh\n{inner} -- sh -c 'cat $AICRUN_RECORD/context.json'")
    settings = cluster.json("srun aicrun exec --grace 30 --timeout 1h -- ./inner.sh")["settings"]
    assert (settings["grace"], settings["timeout"]) == (grace, 0)


def test_the_way_back_names_the_key_that_the_run_was_given(cluster):
    runner = Runner(cluster)
    cut = cluster.wrap("ssh", f"[ ! -e {cluster.cwd}/cut ] || exit 255")
    line = f"{cut} GITHUB_RUN_ID=1 AICRUN_RECONNECT_TIMEOUT=1 aicrun submit --host head --"
    runner.sh(f"{line} true")
    run = runner.spawn(f"{line} sh -c 'echo started; sleep 300'")
    run.await_output("started\n")
    cluster.write("cut", "")
    cluster.kill("KILL", *cluster.processes("stdin.buffer"))
    assert run.wait() == 75 and run.key.endswith(".2") and f"logs -f --host head {run.key}\n" in run.stderr


@pytest.mark.thorough
def test_the_trace_of_session_and_job_comes_over_ssh(cluster):
    line = "aicrun submit --host head --debug --export NONE --env KEPT -- docker run --rm -e KEPT rig/busybox true"
    done = Runner(cluster).run(f"KEPT=hunter2 {line}")
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    for said in ("client@", "session@head", "calling sbatch", "job@node", "GET /containers/json"):
        assert said in done.stderr
    assert "hunter2" not in done.stderr


def test_a_task_that_was_killed_as_it_closed_its_record_leaves_the_index(cluster):
    keep = "cp $AICRUN_STATE_DIR/live/node1/*.json index"
    cluster.sh(
        f"mkdir index; aicrun submit -w node1 -- sh -c 'srun sh -c \"{keep}\"; cp index/* $AICRUN_STATE_DIR/live/node1'"
    )
    assert len(list(cluster.path("index").iterdir())) == 2 and not cluster.unfinished_records()
