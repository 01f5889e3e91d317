"""One contract for every scheduler."""

import importlib.util
import os
import shutil

import pytest

from tests.rig.cluster import ROOT, SITE, SOURCE, STUBBORN, seen
from tests.simulation import contract
from tests.variants import thorough, thorough_except
from tests.waiting import until

SPUR = os.environ.get("AICRUN_TEST_SPUR")
SCHEDULERS = ["slurm", "local"]
if SPUR:
    SCHEDULERS.append(pytest.param("spur", marks=pytest.mark.cluster(spur=SPUR)))
    SCHEDULERS.append(pytest.param("later-spur", marks=pytest.mark.cluster(spur=SPUR, spur_later="yes")))
SCHEDULERS += ["pyslurm"] if importlib.util.find_spec("pyslurm") else []


@pytest.fixture(params=SCHEDULERS)
def aicrun(request, cluster):
    """The command, aimed at one scheduler and one node."""
    chosen = f"env AICRUN_SCHEDULER={request.param} " if request.param in ("local", "pyslurm") else ""
    return lambda verb: f"{chosen}aicrun {verb}" + " -w node1" * (verb == "submit" and request.param != "local")


@pytest.mark.thorough
def test_two_runs_never_share_a_gpu(cluster, aicrun):
    show = "sh -c 'hsa-agents; docker run --rm --gpus all rig/rocm hsa-agents; echo started; sleep $0'"
    first = cluster.spawn(f"exec {aicrun('submit')} --gpus 3 -- {show} 300")
    first.await_output("started\n")
    theirs, ours = seen(first.stdout), seen(cluster.sh(f"{aicrun('submit')} --gpus 2 -- {show} 0"))
    assert theirs == theirs[:3] * 2 and ours == ours[:2] * 2 and len({*theirs, *ours}) == 5


@pytest.mark.parametrize(("script", "code"), [thorough("true", 0), ("exit 3", 3), thorough("kill -KILL $$", 137)])
def test_the_verdict_is_the_commands(cluster, aicrun, script, code):
    done = cluster.run(f"{aicrun('submit')} -- sh -c 'echo out; echo err >&2; {script}'")
    assert (done.returncode, done.stdout) == (code, "out\nerr\n")
    verdict = cluster.json(f"{aicrun('status')} --json")["runs"][0]["verdict"]
    assert (verdict["command_code"], verdict["state"].split()[0]) == (code, "FAILED" if code else "COMPLETED")


@pytest.mark.parametrize("how", [thorough("TERM"), "KILL", thorough("--job"), thorough("--run")])
@pytest.mark.also_on_nfs
def test_a_cancel_leaves_nothing(cluster, aicrun, how):
    repo, _ = cluster.repository({"file": ""})
    run = cluster.spawn(
        f"exec {aicrun('submit')} --gpus 1 --grace 1 --repo {repo} -- docker run rig/busybox {STUBBORN}"
    )
    run.await_output("started\n")
    if how.startswith("--"):
        cluster.sh(f"{aicrun('cleanup')} {how} {run.job if how == '--job' else run.key}")
    else:
        run.signal(how)
    assert run.wait() != 0
    cluster.assert_nothing_left()


def test_a_job_that_waits_for_gpus_times_out_or_gets_its_turn(cluster, aicrun):
    holder = cluster.spawn(f"exec {aicrun('submit')} --gpus 8 -- sh -c 'echo started; sleep 300'")
    holder.await_output("started\n")
    assert cluster.run(f"{aicrun('submit')} --gpus 1 --queue-timeout 1 -- touch ran").returncode == 124
    waiter = cluster.spawn(f"exec {aicrun('submit')} --gpus 1 -- true")
    waiter.await_output("is waiting")
    holder.signal("TERM")
    assert waiter.wait() == 0 and not cluster.path("ran").exists()


def test_an_orphan_is_found_and_ended(cluster, aicrun):
    cluster.sh(f"{aicrun('submit')} --detach -- sleep 300")
    until(lambda: cluster.processes("^sleep 300"))
    cluster.kill("KILL", *cluster.processes("_session"))
    cluster.sh(f"{aicrun('cleanup')} --orphans")
    cluster.assert_nothing_left()


def test_an_unknown_job_is_reported_and_no_error(cluster, aicrun):
    done = cluster.run(f"{aicrun('cleanup')} --job 987654")
    assert done.returncode == 0 and "does not know job 987654" in done.stderr


def test_run_gives_the_commands_verdict(cluster, aicrun):
    done = cluster.run(f"{aicrun('run')} -- sh -c 'echo out; setsid sleep 300 & exit 4'")
    assert (done.returncode, done.stdout) == (4, "out\n")
    cluster.assert_nothing_left()


def test_doctor_finds_nothing_wrong(cluster, aicrun):
    checks = cluster.json(f"{aicrun('doctor')} --json")["checks"]
    assert {"container", "verdict"} <= {check["name"] for check in checks if check["result"] == "ok"}


@pytest.mark.parametrize(
    "clause",
    thorough_except(contract.CLAUSES, "a_job_is_found_by_its_token_alone", "the_later_holder_of_an_id_is_left_alone"),
)
def test_real_slurm_keeps_the_contract_that_the_simulations_scheduler_keeps(cluster, clause):
    shutil.copytree(ROOT / "tests/simulation", cluster.path("tests/simulation"))
    assert cluster.sh(f"PYTHONPATH={SOURCE}:{SITE} python3 -Bm tests.simulation.contract {clause}") == "holds\n"
