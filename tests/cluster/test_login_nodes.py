"""A run outlives the login that started it, and the login node too."""

import json

import pytest

from tests.rig.cluster import STUBBORN
from tests.rig.runner import GITHUB, Runner, assignments
from tests.variants import thorough
from tests.waiting import until

ELSEWHERE = "ci@login2"


@pytest.fixture(autouse=True)
def on_nfs(cluster):
    cluster.keep_state_on_nfs()


def gated(cluster, code=5):
    return f"sh -c 'echo ran >>{cluster.cwd}/runs; echo started; until [ -e {cluster.cwd}/go ]; do sleep 0.05; done; echo done; exit {code}'"


def start(cluster, options="", verb="submit"):
    key = cluster.sh(f"aicrun {verb} --detach {options} -- {gated(cluster)}").strip()
    until(lambda: cluster.read("runs"))
    return key


def end_sessions(cluster, signal):
    cluster.kill(signal, *cluster.processes("_session"))
    until(lambda: not cluster.processes("_session"))


def hosts_of_sessions(cluster, key):
    paths = sorted(cluster.path(f"{cluster.state}/runs/{key}/sessions").glob("[0-9]*.json"))
    return [json.loads(path.read_text())["host"] for path in paths]


@pytest.mark.parametrize("signal", [thorough("TERM"), thorough("HUP"), "KILL"])
def test_of_the_readers_on_another_login_node_exactly_one_adopts_the_run(cluster, signal):
    repo, _ = cluster.repository({"file": ""})
    key = start(cluster, f"--repo {repo}")
    end_sessions(cluster, signal)
    if signal == "KILL":
        cluster.let_beats_age()
    readers = [cluster.spawn(f"exec aicrun logs -f --exit-status {key}", ELSEWHERE) for _ in range(4)]
    for reader in readers:
        reader.await_output("takes over on login2")
    cluster.write("go", "")
    assert [(reader.wait(), reader.stdout) for reader in readers] == [(5, "started\ndone\n")] * 4
    assert hosts_of_sessions(cluster, key) == ["head", "login2"] and cluster.read("runs") == "ran\n"
    cluster.assert_nothing_left()


def test_a_session_that_lives_is_left_in_charge(cluster):
    key = start(cluster)
    beat = cluster.path(f"{cluster.state}/runs/{key}/sessions/1.beat")
    cluster.let_beats_age()
    until(lambda: beat.stat().st_mtime)
    reader = cluster.spawn(f"exec aicrun logs -f --exit-status {key}", ELSEWHERE)
    reader.await_output("started\n")
    cluster.sh("aicrun cleanup --orphans", ELSEWHERE)
    cluster.write("go", "")
    assert reader.wait() == 5 and hosts_of_sessions(cluster, key) == ["head"]


def test_a_session_that_was_taken_for_lost_gives_way(cluster):
    key = start(cluster)
    [first] = cluster.processes("_session")
    cluster.kill("STOP", first)
    cluster.let_beats_age()
    reader = cluster.spawn(f"exec aicrun logs -f --exit-status {key}", ELSEWHERE)
    reader.await_output("takes over")
    cluster.kill("CONT", first)
    until(lambda: first not in cluster.processes())
    cluster.write("go", "")
    assert reader.wait() == 5


@pytest.mark.parametrize("loss", ["logout", thorough("reboot"), thorough("silence")])
def test_cleanup_adopts_a_run_that_has_only_lost_its_login(cluster, loss):
    key = start(cluster)
    end_sessions(cluster, "TERM" if loss == "logout" else "KILL")
    if loss == "reboot":
        path = cluster.path(f"{cluster.state}/runs/{key}/sessions/1.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"boot": "an earlier one"}))
    cluster.let_beats_age()
    user = ELSEWHERE if loss == "silence" else "ci"
    assert cluster.sh("aicrun cleanup --orphans --dry-run", user) == f"would adopt the run {key}\n"
    assert cluster.sh("aicrun cleanup --orphans", user) == f"adopted the run {key}\n"
    cluster.write("go", "")
    cluster.assert_nothing_left()
    assert cluster.run(f"aicrun logs --exit-status {key}").returncode == 5


@pytest.mark.parametrize("how", ["--run", thorough("--job")])
def test_such_a_run_can_be_cancelled_from_another_login_node(cluster, how):
    repo, _ = cluster.repository({"file": ""})
    key = start(cluster, f"--repo {repo}")
    end_sessions(cluster, "TERM")
    cluster.sh(f"aicrun cleanup {how} {key if how == '--run' else cluster.jobs()[0]}", ELSEWHERE)
    cluster.assert_nothing_left()


def test_the_next_run_finishes_one_that_nobody_came_back_for(cluster):
    repo, _ = cluster.repository({"file": ""})
    key = start(cluster, f"--repo {repo}")
    end_sessions(cluster, "TERM")
    cluster.write("go", "")
    cluster.sh("aicrun submit -- true")
    cluster.assert_nothing_left()
    assert cluster.run(f"aicrun logs --exit-status {key}").returncode == 5


@pytest.mark.thorough
def test_a_run_does_not_end_with_the_exec_under_which_it_was_adopted(cluster):
    key = start(cluster)
    end_sessions(cluster, "TERM")
    assert cluster.sh("aicrun run -- aicrun cleanup --orphans") == f"adopted the run {key}\n"
    cluster.write("go", "")
    assert cluster.run(f"aicrun logs -f --exit-status {key}").returncode == 5


@pytest.mark.thorough
def test_a_logout_during_the_fetch_is_no_cancel(cluster):
    repo, _ = cluster.repository({"file": ""})
    stall = f'case "$*" in *fetch*) mkdir {cluster.cwd}/once && sleep 300;; esac'
    cluster.change("/run/rig/bin/git", f'#!/bin/sh\n{stall}\nexec /usr/bin/git "$@"')
    cluster.sh("chmod 755 /run/rig/bin/git", "root")
    run = Runner(cluster).spawn(f"exec aicrun submit --host head --repo {repo} -- true")
    until(lambda: cluster.processes("sleep 300"))
    cluster.kill("TERM", *cluster.processes("_session|stdin.buffer"))
    assert run.wait() == 0, run.stderr
    cluster.assert_nothing_left()


@pytest.mark.thorough
def test_any_number_of_logouts_even_while_a_session_starts(cluster):
    key = start(cluster)
    end_sessions(cluster, "TERM")
    for _ in range(11):
        cluster.sh("aicrun cleanup --orphans")
        end_sessions(cluster, "TERM")
    cluster.write("go", "")
    assert cluster.run(f"aicrun logs -f --exit-status {key}").returncode == 5


def test_a_client_that_went_with_its_login_node_is_no_cancel(cluster):
    run = cluster.spawn(f"exec aicrun submit -- {gated(cluster)}")
    run.await_output("started\n")
    both = [run.pid, *cluster.processes("_session")]
    cluster.kill("STOP", *both), cluster.kill("KILL", *both)
    reader = cluster.spawn(f"exec aicrun logs -f --exit-status {run.key}")
    reader.await_output("takes over")
    cluster.write("go", "")
    assert reader.wait() == 5


def test_a_signal_to_client_and_session_together_still_cancels(cluster):
    run = cluster.spawn(f"exec aicrun submit -- {gated(cluster)}")
    run.await_output("started\n")
    cluster.kill("HUP", *cluster.processes("_session"), run.pid)
    assert run.wait() == 129
    cluster.assert_nothing_left()


@pytest.mark.parametrize(("command", "code"), [("lives", 5), ("is lost", 75)])
def test_the_command_of_run_is_followed_from_another_login_node(cluster, command, code):
    key = start(cluster, verb="run")
    end_sessions(cluster, "TERM")
    if command == "is lost":
        everything = list(cluster.processes())
        cluster.kill("STOP", *everything), cluster.kill("KILL", *everything)
        cluster.let_beats_age()
    reader = cluster.spawn(f"exec aicrun logs -f --exit-status {key}", ELSEWHERE)
    reader.await_output("takes over")
    cluster.write("go", "")
    assert reader.wait() == code and "warning" not in reader.stderr


@pytest.mark.thorough
def test_the_command_of_run_shows_that_it_lives_during_its_teardown_too(cluster):
    cluster.write(
        "ci.sh",
        "#!/bin/sh\n(trap 'touch ending' TERM; touch ready; while :; do sleep 0.1; done) &\n"
        "until [ -e ready ]; do sleep 0.05; done",
    )
    cluster.sh("aicrun run --detach --grace 100 -- ./ci.sh")
    until(cluster.path("ending").exists)
    cluster.let_beats_age()
    [beat] = cluster.path(f"{cluster.state}/local").glob("*/beat")
    until(lambda: beat.stat().st_mtime, timeout=20)


def lose_runner_and_session(cluster, run):
    doomed = [run.pid, *cluster.processes("^(?!.*docker run).*(_session|stdin.buffer)")]
    cluster.kill("STOP", *doomed), cluster.kill("KILL", *doomed)


@pytest.mark.parametrize("swept", [False, thorough(True)], ids=["adopted", "swept"])
def test_a_job_ends_by_itself_when_runner_and_session_are_both_gone(cluster, swept):
    run = Runner(cluster).spawn(
        f"exec aicrun submit --host head --lease 4 --grace 1 -- docker run rig/busybox {STUBBORN}"
    )
    run.await_output("started\n")
    lose_runner_and_session(cluster, run)
    cluster.await_only_records()
    if swept:
        cluster.sh("aicrun submit -- true")
    done = cluster.run(f"aicrun logs -f --exit-status {run.key}")
    assert done.returncode == 75 and "nothing was heard from the runner" in done.stderr
    cluster.assert_nothing_left()


@pytest.mark.thorough
def test_that_holds_for_a_runner_on_the_login_node_itself(cluster):
    run = cluster.spawn(f"{assignments(GITHUB)} exec aicrun submit --lease 4 -- {gated(cluster)}")
    run.await_output("started\n")
    lose_runner_and_session(cluster, run)
    cluster.assert_nothing_left(orphaned=True)


def test_a_job_that_starts_after_the_lease_has_run_out_runs_nothing(cluster):
    run = Runner(cluster).spawn("exec aicrun submit --host head --lease 100 --hold -- touch ran")
    job = run.job
    lose_runner_and_session(cluster, run)
    cluster.sh(f"touch -d '1 hour ago' {cluster.state}/runs/{run.key}/pulse; scontrol release {job}")
    cluster.assert_nothing_left(orphaned=True)
    assert not cluster.path("ran").exists()
