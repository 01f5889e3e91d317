"""What the steps of an allocation do in each other's containers."""

import pytest

from tests.cluster.test_alloc import alloc, release
from tests.cluster.test_fence import import_into_podman, unconstrained
from tests.rig.cluster import TOOLS
from tests.variants import thorough, thorough_except
from tests.waiting import until

needs_compose = pytest.mark.skipif(not (TOOLS / "bin/docker-compose").exists(), reason="compose is not installed")
STACK = """
    services:
      server:
        image: rig/busybox
        command: sleep 300
        stop_grace_period: 0s
        volumes: [data:/data]
    volumes: {data: {}}
"""
SDK = "import docker, sys; docker.from_env().containers.get('server').exec_run(sys.argv[1:])"
START = "docker run -d --name server rig/busybox sleep 300"
CLIENTS = {  # how the container is started, and how it is entered
    "docker": (START, "docker exec server"),
    "as another user": (START, "docker exec -u 1234:56 server"),
    "changing its user": (START, "docker exec server busybox nsenter -F -S 1234 -G 56"),
    "sdk": (START, "/run/rig/venv/bin/python sdk.py"),
    "compose": ("docker compose up -d", "docker compose exec -T server"),
    "podman": ("podman run -d --name server rig/rocm sleep 300", "podman exec server"),
}
# A daemon, a child without variables, one whose parent has gone too, and a parent that ignores TERM.
WORK = 'setsid sleep 551 & env -i sleep 552 & (env -i sleep 553 &); trap "" TERM; echo started; sleep 554'


@needs_compose
@pytest.mark.parametrize(("site", "is_worktree"), [("slurm", True), thorough("slurm", False), thorough("local", True)])
def test_steps_share_a_compose_project_which_goes_with_the_allocation(cluster, site, is_worktree):
    repo, _ = cluster.repository({"compose.yaml": STACK})
    cluster.write("compose.yaml", STACK)
    flags = ("--scheduler local" if site == "local" else "-w node1") + (f" --repo {repo}" if is_worktree else "")
    within = alloc(cluster, f"--gpus 1 {flags}")
    step = f"{within} aicrun step"
    cluster.sh(f"{step} -- sh -ec 'docker compose up -d; docker compose exec -T server touch /data/first'")
    first = cluster.sh(f"{step} -- docker compose ps -q")
    assert cluster.run(f"{step} --timeout 4 -- sh -c 'docker compose up -d; sleep 300'").returncode == 124
    assert cluster.sh(f"{within} aicrun shell $AICRUN_IN -- docker compose exec -T server ls /data").split() == [
        "first"
    ]
    assert cluster.sh(f"{step} -- sh -ec 'docker compose ps -q; docker compose down'") == first != ""
    assert cluster.sh(f"{step} -- docker compose run --rm -T server ls /data") == "first\n"
    cluster.sh(f"{step} -- docker compose {'up -d' if is_worktree else 'down -v'}")
    release(cluster, within)
    assert not cluster.sh("docker volume ls -q; docker network ls -q --filter type=custom")


@pytest.mark.parametrize(
    "client", [*thorough_except([*CLIENTS][:-1], "docker"), thorough("podman", marks=unconstrained)]
)
def test_a_step_that_is_ended_takes_along_what_it_has_started_in_a_container_and_no_more(cluster, client):
    if client == "compose" and not (TOOLS / "bin/docker-compose").exists():
        pytest.skip("compose is not installed")
    if client == "podman":
        import_into_podman(cluster)
    cluster.write("compose.yaml", STACK), cluster.write("sdk.py", SDK)
    (start, enter), within = CLIENTS[client], alloc(cluster, "--gpus 1 -w node1")
    step = f"{within} exec aicrun step"
    cluster.sh(f"{step} -- {start}")
    cluster.sh(f"{step} -- {enter} sh -c 'sleep 555 >/dev/null 2>&1 &'")

    def sleepers():
        return sorted(cluster.sh("pgrep -af '^sleep 55' | cut -d' ' -f3").split())

    # Podman gives it no session, so nothing proves whose an orphan without variables is.
    work = WORK.replace("env -i sleep 553", "sleep 553") if client == "podman" else WORK
    run = cluster.spawn(f"{step} -- {enter} sh -c '{work}'")
    until(lambda: len(sleepers()) == 5, explain=lambda: run.stderr)
    run.signal("TERM")
    assert run.wait() == 143 and sleepers() == ["555"] and "warning" not in run.stderr, run.stderr
    done = cluster.run(f"{step} --timeout 4 -- {enter} sleep 555")
    assert done.returncode == 124 and sleepers() == ["555"], done.stderr
    release(cluster, within)
