"""A site's authorization plugin denies what aicrun's own containers must do without, and aicrun gets round no rule."""

import json
import os

import pytest

from aicrun.containers import helpers
from tests.rig import authz
from tests.rig.cluster import GATE, STUBBORN
from tests.variants import thorough
from tests.waiting import until

pytestmark = pytest.mark.cluster(plugin="host")

SPUR = os.environ.get("AICRUN_TEST_SPUR")
SCHEDULERS = ["slurm", *([pytest.param("spur", marks=pytest.mark.cluster(spur=SPUR))] if SPUR else [])]
# Nothing is known of these at real sites.
MORE = "/dev/* /usr --userns=host --cap-add=* --security-opt=seccomp* --security-opt=label*"
PAYLOAD = f"docker run --name payload rig/busybox {STUBBORN}"
AS_ROOT = "docker run --rm -v $PWD:/w rig/busybox sh -c 'mkdir -m 700 /w/roots; touch /w/roots/file'"
DENIAL = "authorization denied by plugin rig-authz"


def deny(cluster, more="", level="host"):
    cluster.change(str(authz.RULES), f"{authz.LEVELS[level]} {more}")


def kill(cluster, job):
    """Kill all of the job's processes at once, so that none of them can clean up."""
    cluster.kill_at_once(r"_job |aicrun exec |^docker |^/usr/bin/docker ")
    cluster.run(f"scancel {job}")


def tags(cluster):
    return cluster.sh("docker images --format {{.Repository}} | grep aicrun-pins || true").split()


@pytest.mark.thorough
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_the_guards_need_nothing_but_the_socket(cluster, scheduler):
    deny(cluster, f"{MORE} /usr/* /lib* /home/* /var/tmp/* /tmp/*")
    cluster.write("work", f"#!/bin/sh\ndocker tag rig/busybox mine\n{PAYLOAD}")
    run = cluster.spawn("exec aicrun submit -w node1 -- ./work")
    run.await_output("started\n")
    assert len(cluster.guards()) == 2 and tags(cluster)
    kill(cluster, run.job)
    run.wait()
    cluster.assert_nothing_left()
    until(lambda: not tags(cluster))
    assert "warning" not in run.stdout + run.stderr and "no guard" not in run.stderr


@pytest.mark.thorough
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_steps_container_is_kept_for_a_job_that_has_no_process_on_the_node(cluster, scheduler):
    deny(cluster, "/dev/* /home/* --userns=host --cap-add=*" + " /usr" * (scheduler == "spur"))
    start = "srun aicrun exec -- docker run -d --name server rig/busybox sleep 3000"
    cluster.write("job.sh", f"#!/bin/bash -e\n{start}\nsrun docker exec server echo still there\n{GATE}")
    run = cluster.spawn("exec salloc ./job.sh" if scheduler == "slurm" else "exec sbatch -o out -e out job.sh")
    until(lambda: "still there" in run.stdout + cluster.read("out"), explain=lambda: run.stderr + cluster.read("out"))
    assert "warning" not in run.stderr + cluster.read("out")
    cluster.write("go", "")
    cluster.assert_nothing_left()


def test_roots_files_are_handed_back_and_an_image_runs(cluster):
    deny(cluster, f"{MORE} /usr/* /lib*")
    repo, _ = cluster.repository({"work": f"#!/bin/sh\n{AS_ROOT}"})
    for line in (f"--repo {repo} -- ./work", f"--repo {repo} --in-image rig/busybox --as-root -- mkdir -p roots/own"):
        done = cluster.run(f"AICRUN_KEEP_WORKTREES=0 aicrun submit {line}")
        assert done.returncode == 0 and "warning" not in done.stdout + done.stderr, done.stdout + done.stderr
    cluster.assert_nothing_left()


@pytest.mark.thorough
def test_privileged_reaches_the_plugin_as_written(cluster):
    cluster.write("compose.yaml", "services: {app: {image: rig/busybox, privileged: true, network_mode: none}}")
    create = "docker create --privileged rig/busybox true"
    lines = {
        f"aicrun exec -- {create}": 1,
        f"AICRUN_GATE=0 aicrun exec -- {create}": 1,
        f"aicrun exec -- sh -c '/usr/bin/{create}'": 1,
        "aicrun exec -- docker run --privileged rig/busybox true": cluster.run(
            create.replace("create", "run")
        ).returncode,
        "aicrun exec --in-image rig/busybox --engine-option=--privileged -- true": 125,
    }
    if cluster.run("docker compose version").returncode == 0:
        lines["aicrun exec -- docker compose create"] = 1
    for line, code in lines.items():
        done = cluster.run(f"AICRUN_SCHEDULER=local AICRUN_PRIVILEGED=confine {line}")
        assert (done.returncode, DENIAL in done.stderr) == (code, True), f"{line}\n{done.stderr}"
        assert "advisory" not in done.stderr, line

    cluster.change(str(authz.RULES), "/")
    cluster.write("show", f"docker inspect -f '{{{{.HostConfig.Privileged}}}} {{{{.Config.Env}}}}' $({create})")
    output = cluster.in_job("AICRUN_PRIVILEGED=confine aicrun exec -- sh show")
    assert "true [" in output and "ROCR_VISIBLE_DEVICES=" in output and output.count("advisory") == 1


def test_a_request_for_gpus_that_is_denied_without_aicrun_is_denied_with_it(cluster):
    deny(cluster, "/dev/* --device=/dev/dri --device-cgroup-rule --gpus")
    denied = [
        "-v /dev:/dev",
        "-v /dev/dri:/dev/dri",
        "--device /dev/dri",
        "--device-cgroup-rule 'c 226:* rwm'",
        "--gpus 1",
    ]
    clients = ["docker", "aicrun exec -- docker", "aicrun exec -- sh -c '/usr/bin/docker \"$@\"' sh"]
    lines = [f"{client} run --rm {flags} rig/busybox true" for flags in denied for client in clients]
    lines.append("aicrun exec -- docker run --rm --device /dev/kfd rig/busybox true")
    output = cluster.in_job("\n".join(f"{line} 2>>errors && echo 0 || echo $?" for line in lines))
    assert [code == "0" for code in output.split()] == [False] * (len(lines) - 1) + [True], output
    assert cluster.read("errors").count(DENIAL) == len(lines) - 1
    cluster.assert_nothing_left()


@pytest.mark.thorough
def test_the_guards_image_holds_the_interpreter_behind_a_wrapper(cluster):
    cluster.write("python3", '#!/bin/bash\nexec /usr/bin/python3 "$@"')
    make = f"""
        from aicrun.containers import helpers
        from aicrun.containers.engine import Engine
        helpers.PYTHON, helpers.IMAGE = "{cluster.cwd}/python3", "wrapped"
        helpers.make_image(Engine.installed()[0])
    """
    cluster.sh(f"/run/rig/venv/bin/python {cluster.write('make.py', make)}")
    cluster.sh(f"docker run --rm wrapped {cluster.cwd}/python3 -I -S -c 'import json, socket, subprocess'")


def test_the_gate_does_not_stand_in_for_a_socket_that_is_denied(cluster):
    exec_ = "aicrun exec --scheduler local --gpus 0 -- sh -c"
    lines = [
        f"{exec_} 'docker run --rm -v {source}:/s.sock rig/busybox test -S /s.sock'"
        for source in ("/var/run/docker.sock", "${DOCKER_HOST#unix://}")
    ]
    assert [cluster.run(line).returncode for line in lines] == [0, 0]
    deny(cluster, level="socket")
    for done in map(cluster.run, lines):
        assert done.returncode and f"docker: Error response from daemon: {DENIAL}" in done.stderr, done
        assert done.stderr.count("running without a guard container") == 1


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_without_the_socket_a_job_cleans_up_the_node(cluster, scheduler):
    deny(cluster, level="socket")
    repo, _ = cluster.repository({"work": f"#!/bin/sh\n{AS_ROOT}\ndocker tag rig/busybox mine\n{PAYLOAD}"})
    run = cluster.spawn(f"AICRUN_KEEP_WORKTREES=0 exec aicrun submit -w node2 --gpus 1 --repo {repo} -- ./work")
    run.await_output("started\n")
    kill(cluster, run.job)
    assert run.wait() != 0
    assert not cluster.containers() and not tags(cluster), run.stderr
    assert "warning" not in run.stdout + run.stderr
    sent = cluster.sh(f"scontrol show job {run.await_output('job ([0-9]+) removes')[1]}")
    assert "NodeList=node2" in sent and "Partition=gpu" in sent and "gres/gpu" not in sent
    cluster.assert_nothing_left()


@pytest.mark.thorough
@pytest.mark.parametrize("line", ["aicrun run -- sbatch work", thorough("AICRUN_IN=$(aicrun alloc) aicrun step work")])
def test_so_it_does_for_run_and_alloc(cluster, line):
    deny(cluster, level="socket")
    cluster.write("work", f"#!/bin/sh\n{PAYLOAD}")
    cluster.spawn(line)
    until(lambda: "payload" in cluster.containers())
    cluster.sh(f"scancel --full --signal=KILL {cluster.jobs()[0]}")
    cluster.assert_nothing_left()


@pytest.mark.thorough
def test_a_node_that_takes_no_job_is_named_and_cleaned_up_later(cluster):
    deny(cluster, level="socket")
    run = cluster.spawn(f"exec aicrun submit -w node1 -- {PAYLOAD}")
    run.await_output("started\n")
    cluster.sh("scontrol update NodeName=node1 State=DRAIN Reason=test", "root")
    cluster.afterwards("scontrol update NodeName=node1 State=RESUME || true")
    kill(cluster, run.job)
    run.wait()
    assert "cleans up node1 has not run yet" in run.stderr
    waiting = cluster.jobs()
    cluster.run(f"aicrun cleanup --run {run.key}")
    assert cluster.jobs() == waiting and len(waiting) == 1 and "payload" in cluster.containers()
    cluster.sh("scontrol update NodeName=node1 State=RESUME", "root")
    until(lambda: not cluster.jobs(), timeout=90)
    assert not cluster.containers()
    cluster.sh(f"aicrun cleanup --run {run.key}")
    assert not cluster.leftovers()


@pytest.mark.parametrize(("level", "unwell"), [thorough("host", []), ("socket", ["guard"])])
def test_doctor_names_the_plugin_and_what_it_denies(cluster, level, unwell):
    deny(cluster, level=level)
    checks = {check["name"]: check for check in json.loads(cluster.sh("aicrun doctor --json"))["checks"]}
    socket = ", /var/run/docker.sock" * (level == "socket")
    denied = f"binds of /, /dev, /proc, /home{socket}; --privileged, --pid=host"
    assert checks["authorization"]["detail"] == f"the plugin rig-authz denies {denied}"
    assert [name for name, check in checks.items() if check["result"] != "ok"] == unwell
    cluster.assert_nothing_left()


@pytest.mark.thorough
def test_a_site_that_denies_new_images_still_gives_gpus_and_still_judges_the_request(cluster):
    cluster.run(f"docker rmi {helpers.IMAGE}")
    deny(cluster, "/images/create --gpus")
    line = "aicrun exec -- docker run --rm {} rig/busybox true 2>>errors && echo 0 || echo $?"
    output = cluster.in_job("\n".join(map(line.format, ("--device /dev/dri", "--gpus 1"))))
    assert output.split() == ["0", "125"] and "--gpus is not allowed" in cluster.read("errors"), cluster.read("errors")
    assert "the plugin rig-authz denies binds of /," in cluster.run("aicrun doctor").stdout


@pytest.mark.thorough
def test_without_the_socket_the_pins_of_a_job_that_has_only_tasks_go_with_the_run(cluster):
    deny(cluster, level="socket")
    done = cluster.run("aicrun run -- srun docker tag rig/busybox mine")
    assert done.returncode == 0 and not tags(cluster) and "warning" not in done.stderr, done.stderr
    cluster.assert_nothing_left()


@pytest.mark.thorough
def test_each_node_of_a_killed_job_gets_a_cleanup_job_of_its_own(cluster):
    deny(cluster, level="socket")
    cluster.write("work", f"#!/bin/sh\ndocker run -d rig/busybox sleep 600\nsrun docker run rig/busybox {STUBBORN}")
    path = cluster.wrap("sbatch", '[[ $* != *--nodelist=node2* ]] || set -- --hold "$@"')
    run = cluster.spawn(f"{path} exec aicrun submit -N2 -- ./work")
    until(lambda: run.stdout.count("started\n") == 2)
    cluster.kill_at_once(r"_job |_task |^docker |^/usr/bin/docker ")
    first, second = (run.await_output(f"job ([0-9]+) removes what .* on {node}")[1] for node in ("node1", "node2"))
    until(lambda: first not in cluster.jobs())  # it finds the other node's task unfinished
    cluster.sh(f"scontrol release {second}")
    assert run.wait() != 0 and "warning" not in run.stderr, run.stderr
    cluster.assert_nothing_left()
