"""aicrun's own trouble harms neither the command nor a later run."""

import re

import pytest

from tests.rig.cluster import GATE, GPU_FLAGS, SITE, SOURCE, seen
from tests.variants import thorough, thorough_except
from tests.waiting import until

FILL = "cat /dev/zero >{0}/fill 2>&- || true"


@pytest.mark.parametrize(("disk", "flags"), [("state", ""), ("logs", "-o logs/out")])
def test_the_logs_disk_is_full_for_a_while(cluster, disk, flags):
    cluster.mount(disk)
    script = f"echo started; {GATE}; seq 100000; touch written; until [ -e freed ]; do sleep 0.05; done"
    run = cluster.spawn(f"exec aicrun submit {flags} -- sh -ec '{script}'")
    run.await_output("started\n")
    cluster.sh(f"{FILL.format(disk)}; touch go")
    until(lambda: cluster.path("written").exists() or run.process.poll() is not None)
    cluster.sh(f"sleep 1; rm {disk}/fill; touch freed")  # the outage has to last, or there is none
    assert run.wait() == 0 and run.stdout.split() == ["started", *map(str, range(1, 100001))], run.stderr
    assert "the log could not be written" in run.stderr


def test_output_that_the_logs_disk_never_takes_fails_the_run(cluster):
    cluster.mount("logs")
    done = cluster.run(f"aicrun submit -o logs/out -- sh -c '{FILL.format('logs')}; seq 100000'")
    assert done.returncode == 75 and f"are lost: {cluster.cwd}/logs/out: No space left" in done.stderr, done.stderr
    cluster.assert_nothing_left()


def test_a_command_that_fills_the_disk_keeps_its_own_code(cluster):
    cluster.mount("state")
    repo, _ = cluster.repository({"file": ""})
    done = cluster.run(f"aicrun submit --repo {repo} -- sh -c '{FILL.format('.')}; exit 3'")
    assert done.returncode == 3 and "worktrees" not in cluster.sh("find state -name fill"), done.stderr


@pytest.mark.parametrize(
    ("make", "arrives"),
    [("head -c 50M /dev/zero >out/big", True), ("head -c 50M /dev/zero | split -b 500K - out/", False)],
    ids=["one large file", "many small ones"],
)
def test_results_that_do_not_fit_fail_the_run(cluster, make, arrives):
    cluster.mount("state")
    done = cluster.run(f"aicrun submit --collect out -- sh -c 'mkdir out; echo ok >out/report; {make}'")
    assert done.returncode == 75 and f"Copy them from head:{cluster.cwd}" in done.stderr, done.stderr
    assert [path.name for path in cluster.path("aicrun-results/out").glob("*")] == ["report"] * arrives
    assert int(cluster.sh("du -sm --exclude=code state").split()[0]) < 3


@pytest.fixture
def venv(cluster):
    cluster.sh(f"""
        python3 -m venv --without-pip venv; site=$(echo venv/lib/*/site-packages)
        cp -r {SOURCE}/aicrun {SITE}/{{click,h11,tomli,psutil}} $site; find $site/tomli -name '*.so' -delete
        printf '#!%s\\nfrom aicrun.__main__ import main\\nmain()\\n' $PWD/venv/bin/python >venv/bin/aicrun; chmod +x venv/bin/aicrun
    """)
    return f"{cluster.cwd}/venv"


CHANGES = {
    "deleted": "rm -rf {0}",
    "upgraded": "find {0} -name *.pyc -delete; find {0} -path */aicrun/*.py | xargs sed -i 1iraise",
}


@pytest.mark.parametrize("change", thorough_except(CHANGES, "upgraded"))
@pytest.mark.parametrize("verb", ["srun --gpus 1 {} exec", thorough("{} submit --gpus 1")])
def test_the_installation_changes_under_a_run(cluster, venv, verb, change):
    repo, _ = cluster.repository({"file": ""})
    script = f"set -f; {CHANGES[change].format(venv)}; docker run {GPU_FLAGS} rig/rocm hsa-agents; sleep 300 & echo HIP out of memory; exit 3"
    done = cluster.run(f"{verb.format(f'{venv}/bin/aicrun')} --repo {repo} -- sh -c '{script}'")
    assert (done.returncode, seen(done.stdout)) == (3, cluster.gpus(0, 1)), done.stderr
    assert "submit" not in verb or "ran out of GPU memory" in done.stderr
    cluster.assert_nothing_left()


def test_a_command_line_does_without_a_gate_that_cannot_start(cluster, venv):
    script = f"docker run {GPU_FLAGS} rig/rocm hsa-agents; ! /usr/bin/docker ps"
    done = cluster.run(f"rm -r {venv}/lib/*/*/h11; srun --gpus 1 {venv}/bin/aicrun exec -- sh -ec '{script}'")
    assert (done.returncode, seen(done.stdout)) == (0, cluster.gpus(0, 1)) and "cannot start" in done.stderr


@pytest.mark.thorough
def test_the_installation_goes_while_the_job_waits(cluster, venv):
    run = cluster.spawn(f"exec {venv}/bin/aicrun submit --hold --collect out -- srun touch out")
    job = run.job
    cluster.sh(f"rm -rf {venv}; scontrol release {job}")
    assert run.wait() == 0 and cluster.path("aicrun-results/out").exists(), run.stderr


@pytest.mark.parametrize("links", ["ln -s .. build/source", "ln -s .. build/source; ln -s .. build/again"])
def test_results_behind_links_that_loop_are_collected_once(cluster, links):
    repo, _ = cluster.repository({"file": ""})
    cluster.run(
        f"aicrun submit --repo {repo} --collect '**/*.xml' -- sh -c 'mkdir build; touch build/unit.xml; {links}'",
        timeout=60,
    )
    assert cluster.sh("find aicrun-results -type f") == "aicrun-results/build/unit.xml\n"


@pytest.mark.thorough
@pytest.mark.parametrize("depth", [1200, 2500])
def test_a_very_deep_tree_goes(cluster, depth):
    deep = f"#!/usr/bin/python3\nimport os\nfor _ in range({depth}): os.mkdir('d'); os.chdir('d')\nopen('file', 'w')\nos.chmod('.', 0o500)"
    repo, _ = cluster.repository({"deep": deep})
    cluster.afterwards("rm -rf state aicrun-results")
    done = cluster.run(f"aicrun submit --repo {repo} --collect d -- ./deep")
    assert done.returncode == (75 if 2 * depth > 4096 else 0) and "cleaned up" not in done.stderr, done.stderr
    assert "removed the kept worktree" in cluster.sh("aicrun cleanup --orphans --older-than 0")
    cluster.assert_nothing_left()


@pytest.mark.thorough
def test_a_tree_that_cannot_go_stops_costing_later_runs(cluster):
    repo, _ = cluster.repository({"file": ""})
    cluster.sh(
        f"AICRUN_KEEP_WORKTREES=0 aicrun exec --scheduler local --repo {repo} -- sh -c 'sudo mkdir -p root/owned'"
    )
    traces = [cluster.run("aicrun exec --scheduler local --gpus 0 --debug -- true") for _ in range(4)]
    assert [done.returncode for done in traces] == [0] * 4
    assert [len(re.findall(r"wrote \S+closed.json", done.stderr)) for done in traces] == [2, 2, 1, 1]
    cluster.sh("sudo rmdir state/worktrees/*/repo/root/owned; aicrun cleanup --orphans")
    assert not cluster.leftovers()


@pytest.mark.parametrize(
    "files",
    [
        "jobs/*",
        thorough("worktree.json"),
        thorough("execs/*/progress.json"),
        thorough("execs/*/engines/*"),
        thorough("sessions/1.json"),
    ],
)
def test_a_damaged_file_changes_no_verdict_and_hides_nothing(cluster, files):
    repo, _ = cluster.repository({"file": ""})
    script = f"docker run -d rig/busybox sleep 300; echo started; cd {cluster.cwd}; {GATE}; exit 3"
    run = cluster.spawn(f"AICRUN_GUARD=false exec aicrun submit --grace 0 --repo {repo} -- sh -c '{script}'")
    run.await_output("started\n")
    cluster.sh(f"truncate -s 9 state/runs/{run.key}/{files}; touch go")
    assert run.wait() == 3 and "warning" not in run.stderr, run.stderr
    cluster.assert_nothing_left()


def test_a_job_whose_record_is_damaged_is_still_cancelled(cluster):
    key = cluster.sh("aicrun submit --detach --hold -- true").strip()
    cluster.kill("KILL", *cluster.processes("_session"))
    cluster.sh(f"truncate -s 0 state/runs/{key}/jobs/*; aicrun cleanup --run {key}")
    assert not cluster.leftovers()


@pytest.mark.parametrize("verb", ["exec --scheduler local", thorough("submit"), thorough("run")])
@pytest.mark.parametrize(
    "surroundings",
    ["exec <&- >&-", thorough('ulimit -n 2048; for n in $(seq 3 1100); do eval "exec $n</dev/null"; done')],
    ids=["closed streams", "1,100 descriptors"],
)
def test_odd_surroundings(cluster, verb, surroundings):
    done = cluster.run(
        f"{surroundings}; aicrun {verb} -- sh -c 'docker run --rm rig/busybox true; seq 20 2>&-; sleep 1; exit 3'"
    )
    assert done.returncode == 3 and "warning" not in done.stderr, done.stderr


def test_a_deleted_working_directory(cluster):
    gone = "mkdir gone; cd gone; rmdir ../gone;"
    assert cluster.run(f"{gone} aicrun exec --scheduler local -- sh -c 'exit 3'").returncode == 3
    assert cluster.run(f"{gone} aicrun status").returncode == 0
    done = cluster.run(f"{gone} aicrun submit -- true")
    assert done.returncode == 125 and "working directory has been deleted" in done.stderr


@pytest.mark.parametrize(
    "line",
    [
        "AICRUN_CONFIG=/dev/zero aicrun exec -- true",
        thorough("aicrun run -- sbatch /dev/zero"),
        thorough("aicrun run -- sh -c 'sbatch </dev/zero'"),
        thorough("aicrun run -- bash -c 'docker run --env-file <(yes) rig/busybox'"),
    ],
)
def test_input_without_end_is_refused(cluster, line):
    done = cluster.run(f"ulimit -v 2000000; {line}")
    assert done.returncode == 125 and "larger than the limit of" in done.stderr, done.stderr
