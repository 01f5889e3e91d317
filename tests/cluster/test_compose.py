"""Compose under exec. The job holds renderD128 and renderD134."""

import pytest

from tests.rig.cluster import TOOLS, seen

pytestmark = pytest.mark.skipif(not (TOOLS / "bin/docker-compose").exists(), reason="compose is not installed")
BOTH = ["renderD128", "renderD134"]
STACK = """
    name: stack
    x-gpu: &gpu
      image: rig/rocm
      devices: [/dev/kfd, /dev/dri]
      group_add: [video, render]
      stop_grace_period: 0s
    services:
      server:
        <<: *gpu
        container_name: server
        ipc: shareable
        volumes: [data:/data]
        command: sh -c 'hsa-agents >/data/seen; sleep 300'
      client:
        <<: *gpu
        profiles: [test]
        pid: service:server
        ipc: service:server
        environment: {ROCR_VISIBLE_DEVICES: "${MASK:-1}", PRICE: "$$5"}
        command: sh -c 'hsa-agents; echo costs $$PRICE'
      foreign:
        image: rig/rocm
        profiles: [never]
        devices: [/dev/dri/renderD130]
    volumes: {data: {}}
"""


@pytest.fixture(autouse=True)
def stack(cluster):
    cluster.neighbour()
    cluster.write("compose.yaml", STACK)
    before = cluster.read("compose.yaml")
    yield
    assert cluster.read("compose.yaml") == before


@pytest.mark.parametrize("compose", ["docker compose", "docker-compose"])
@pytest.mark.slow
def test_run_with_anchors_profiles_interpolation_and_shared_namespaces(cluster, compose):
    output = cluster.in_job(
        f"""
        aicrun exec --grace 0 -- {compose} run --rm -T client
        MASK=$SLURM_JOB_GPUS aicrun exec --grace 0 -- sh -c '{compose} run --rm -T client'
        aicrun exec --grace 0 -- {compose} run --rm -T -e ROCR_VISIBLE_DEVICES=0 client
        aicrun exec -- {compose} run foreign || echo exit $?
        """
    )
    assert seen(output) == [BOTH[1], *BOTH, BOTH[0]]
    assert output.count("costs $5") == 3 and "exit 125" in output
    cluster.assert_nothing_left()
    assert "stack" not in cluster.sh("docker network ls; docker volume ls")


def test_several_files_and_the_other_ways_to_ask(cluster):
    more = """
        services:
          reserved:
            image: rig/rocm
            command: hsa-agents
            deploy: {resources: {reservations: {devices: [{capabilities: [gpu], count: 1}]}}}
          capable:
            image: rig/rocm
            command: hsa-agents
            deploy: {resources: {reservations: {devices: [{capabilities: [compute, video]}]}}}
          toolkit: {image: rig/rocm, command: hsa-agents, runtime: amd, environment: [AMD_VISIBLE_DEVICES=1]}
          plain: {image: rig/rocm, command: "sh -c 'ls /dev/kfd || echo no gpu'"}
    """
    cluster.write("more.yaml", more)
    up = "aicrun exec -- docker compose -f compose.yaml -f more.yaml up --no-log-prefix"
    output = cluster.in_job(f"{up} reserved; {up} toolkit; {up} capable; {up} plain")
    assert seen(output) == BOTH * 2 and "no gpu" in output


def test_a_detached_stack_serves_later_commands_without_being_recreated(cluster):
    output = cluster.in_job(
        """
        aicrun exec -- docker compose up -d; first=$(docker inspect -f {{.Id}} server)
        aicrun exec -- docker compose run --rm -T client
        aicrun exec -- docker compose exec -T -e ROCR_VISIBLE_DEVICES=3,4 server hsa-agents
        [ $first = $(docker inspect -f {{.Id}} server) ]
        """
    )
    assert seen(output) == [BOTH[1], *BOTH]
    cluster.assert_nothing_left()


def test_two_jobs_with_the_same_file_do_not_touch_each_other(cluster):
    cluster.write(
        "test.sh",
        """
        #!/bin/sh -e
        docker compose up -d; touch up-$1
        until [ -e $2 ]; do sleep 0.05; done
        docker compose exec -T server hsa-agents
        docker compose down -v; touch down-$1
        """,
    )
    jobs = [
        cluster.sbatch(f"aicrun exec -- ./test.sh {turn}", "--gres=gpu:2 -w node1") for turn in ("a up-b", "b down-a")
    ]
    assert [job.wait() for job in jobs] == ["COMPLETED"] * 2, [job.output for job in jobs]
    assert [seen(job.output) for job in jobs] == [BOTH, cluster.gpus(5, 2)]
    cluster.assert_nothing_left()


def test_a_container_from_before_is_never_reused_with_its_old_gpus(cluster):
    cluster.write(
        "plain.yaml", "services: {app: {image: rig/rocm, command: hsa-agents, devices: [/dev/kfd, /dev/dri]}}"
    )
    cluster.sh("docker compose -f plain.yaml create")
    assert seen(cluster.in_job("aicrun exec -- docker compose -f plain.yaml up --no-recreate --no-log-prefix")) == BOTH
