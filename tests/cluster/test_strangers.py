"""A job's clean-up commands, on an engine where a colleague works without aicrun and another job runs."""

import pytest

from tests.rig.cluster import GATE, STUBBORN
from tests.variants import thorough

ON_NODE = "--gres=gpu:1 -w node1"
CLIENTS = [thorough("docker", "true"), ("/usr/bin/docker", "true"), thorough("docker", "false")]
THEIRS = f"""
    docker run -d --name service -e WHO=colleague rig/busybox {STUBBORN}
    docker create --name stopped rig/busybox true; docker network create their-net
    docker run --rm -v their-data:/d rig/busybox touch /d/theirs
    docker run --name gone -v /anonymous rig/busybox true; docker rm gone
"""
NEIGHBOUR = """
    docker network create live-net; docker volume create live-data; docker run --name idle rig/busybox true
    docker run -d --name live rig/busybox sleep 300; echo started; sleep 300
"""
MINE = """
    $d network create my-net; $d volume create my-created; $d run -d --name my-server rig/busybox sleep 300
    $d run --name my-done -v my-bound:/a -v /anonymous --mount src=my-mounted,dst=/b rig/busybox true
"""
EVERYTHING = "docker ps -a --format '{{.Names}} {{.State}}'; docker network ls -q; docker volume ls -q"


def run(cluster, text, client="docker", gate="true"):
    path = cluster.write("script", f"#!/bin/bash -e\nset -o pipefail; d={client}\n{text}")
    return cluster.in_job(f"AICRUN_GATE={gate} aicrun exec --grace 0 -- {path}", ON_NODE)


def everything(cluster):
    return sorted(cluster.sh(EVERYTHING).splitlines())


@pytest.mark.parametrize(("client", "gate"), CLIENTS)
def test_prunes_and_removals_take_the_jobs_own_and_pass(cluster, client, gate):
    cluster.sh(THEIRS, "other")
    cluster.write("neighbour", f"#!/bin/sh -e\n{NEIGHBOUR}")
    cluster.sbatch("aicrun exec -- ./neighbour", ON_NODE, "other").await_output("started")
    before, volumes = everything(cluster), cluster.sh("docker volume ls -q | wc -l")
    mine = "$(docker ps -a --format {{.Names}}; docker network ls --format {{.Name}})"
    left = f'echo left $(echo "{mine}" | grep my-) $(docker volume ls -q | wc -l)'
    named_too = "--all" if cluster.new_docker and client == "docker" else ""  # as 20.10 does by itself
    output = run(
        cluster,
        f"""
        {MINE}
        $d container prune -f --filter label!=keep; $d network prune -f; $d volume prune -f {named_too}; {left}
        $d ps -q | xargs $d stop -t 0; $d system prune -f --volumes; {left}
        {MINE}
        $d kill $($d ps -q); $d rm -f $($d ps -aq); $d volume rm $($d volume ls -q)
        $d network rm $($d network ls -qf type=custom); {left}
        """,
        client,
        gate,
    )
    assert f"left my-server {volumes}" in output and output.count(f"left {volumes}") == 2, output
    assert output.count("aicrun: ") == 1, output
    assert everything(cluster) == before


@pytest.mark.thorough
@pytest.mark.parametrize("client", ["docker", "/usr/bin/docker"])
def test_a_strangers_name_means_the_jobs_own_once_the_job_has_cleared_it(cluster, client):
    cluster.sh(THEIRS, "other")
    before = everything(cluster)
    output = run(
        cluster,
        """
        $d rm $($d ps -qf name=service) || true; $d exec service sh -c 'echo first $WHO'; $d inspect service >/dev/null
        $d network create their-net || echo network exists
        $d rm -f service; $d network rm their-net; $d inspect service 2>/dev/null || echo cleared
        $d network create their-net; $d run -d --name service --network their-net -e WHO=job rig/busybox sleep 300
        $d exec service sh -c 'echo then $WHO'; echo listed $($d ps -af name=service --format {{.Names}})
        $d run --rm --name stopped rig/busybox true; $d start stopped || echo not theirs
        $d volume create their-data; $d volume rm their-data
        $d run --rm -v their-data:/d rig/busybox rm /d/theirs || echo exit $?
        """,
        client,
    )
    lines = ("first colleague", "network exists", "cleared", "then job", "listed service", "not theirs", "exit 125")
    assert all(f"{line}\n" in output for line in lines), output
    assert everything(cluster) == before
    cluster.sh("docker run --rm -v their-data:/d rig/busybox ls /d/theirs")


def test_without_a_gate_a_strangers_name_is_refused(cluster):
    cluster.sh(THEIRS, "other")
    lines = ("run --name service rig/busybox true", "exec service true", "restart service")
    output = run(cluster, "; ".join(["$d rm -f service", *(f"$d {x} || echo exit $?" for x in lines)]), gate="false")
    assert output.count("exit 125") == len(lines), output


@pytest.mark.thorough
def test_a_server_that_was_spared_is_not_tested_in_place_of_the_jobs(cluster):
    start = "docker run -d --name server --network host rig/busybox httpd -f -p 8000"
    cluster.sh(start, "other")
    done = cluster.run(f"aicrun submit --retries 0 -- sh -c 'docker rm -f server; {start}'")
    assert done.returncode == 75 and "the host's network" in done.stderr, done.stderr


@pytest.mark.thorough
@pytest.mark.parametrize("gate", ["true", "false"])
def test_a_later_job_removes_the_users_volumes_unless_a_live_job_uses_them(cluster, gate):
    make = "$d run --name box -v a-old:/a -v a-used:/b -v /anonymous rig/busybox true; $d rm box"
    run(cluster, make, gate=gate)
    cluster.in_job(f"AICRUN_GATE={gate} aicrun exec -- docker network create kept", ON_NODE)
    use = f"docker run --rm -v a-used:/b rig/busybox echo started; {GATE}"
    user = cluster.sbatch(f"AICRUN_GATE={gate} aicrun exec -- sh -c '{use}'", ON_NODE).await_output("started")
    assert len(cluster.sh("docker volume ls -q").split()) == 3
    run(cluster, "$d network inspect kept; $d network rm kept; $d volume rm $($d volume ls -q)", gate=gate)
    assert cluster.sh("docker volume ls -q; docker network ls -qf name=kept") == "a-used\n"
    cluster.write("go", "")
    user.wait()
    cluster.assert_nothing_left()


@pytest.mark.thorough
def test_podman_spares_on_roots_engine_and_not_on_the_users_own(cluster):
    cluster.afterwards("podman rm -af -t0; podman volume prune -f")
    for podman in ("sudo podman", "podman"):
        cluster.sh(f"{podman} image exists rig/rocm || {podman} import -q {cluster.dir}/rocm.tar rig/rocm")
        cluster.sh(f"{podman} create --name old -v old-data:/d rig/rocm true")
    clear = """
        $d create --name mine -v my-data:/d rig/rocm true; $d container prune -f; $d volume prune -f; $d network prune -f
        $d create --name mine rig/rocm true; $d rm -af
        echo left $($d ps -a --format {{.Names}}) $($d volume ls -q)
    """
    assert run(cluster, clear, "'sudo podman'").endswith("left old old-data\n")
    assert run(cluster, clear, "podman").endswith("left\n")
