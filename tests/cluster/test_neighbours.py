"""Two jobs on one node: their names, networks and ports, and scripts that stop everything."""

import re

import pytest

from tests.rig.cluster import GATE, GPU_FLAGS, STUBBORN, TOOLS, seen
from tests.variants import thorough
from tests.waiting import until

needs_compose = pytest.mark.skipif(not (TOOLS / "bin/docker-compose").exists(), reason="compose is not installed")
ON_NODE = "--gres=gpu:1 -w node1"
SERVE = "sh -c 'mkdir /w; echo $JOB >/w/index.html; exec httpd -f -p 8000 -h /w'"
MEET = f"echo up; {GATE}"
STACK = """
    name: stack
    services:
      cache: {{image: rig/busybox, container_name: cache, environment: [JOB], stop_grace_period: 0s, {0}, command: "{1}"}}
    networks: {{aic: {{name: aic, external: {2}}}}}
"""


def copies(cluster, text, users=("ci", "ci"), launch="aicrun exec --grace 0 -- ./copy.sh"):
    """The second starts once the first is up."""
    cluster.write("copy.sh", f"#!/bin/bash -e\nexport JOB=$SLURM_JOB_ID\n{text}")
    first = cluster.sbatch(launch, ON_NODE, users[0]).await_output("up\n")
    return first, cluster.sbatch(launch, ON_NODE, users[1])


def finish(cluster, *jobs):
    for job in jobs:
        job.await_output("up\n")
    cluster.write("go", "")
    assert [job.wait() for job in jobs] == ["COMPLETED"] * len(jobs), [job.output for job in jobs]


def exit_code(cluster, job):
    job.wait()
    return int(re.search(r"ExitCode=(\d+)", cluster.sh(f"scontrol show job {job.id}"))[1])


def stack(cluster, network, external="false"):
    cluster.write("compose.yaml", STACK.format(network, SERVE.replace("$", "$$"), external))


@pytest.mark.parametrize(
    "client, users",
    [thorough("docker", ("ci", "ci")), thorough("docker", ("ci", "other")), ("/usr/bin/docker", ("other", "ci"))],
)
def test_two_copies_of_a_script_use_the_same_names_and_never_meet(cluster, client, users):
    jobs = copies(
        cluster,
        f"""
        d={client}
        ! $d inspect ci_server 2>/dev/null || exit 9; [ -z "$($d ps -aqf name=ci_server)" ]
        $d rm -f ci_server; $d network inspect net >/dev/null 2>&1 || $d network create net
        $d run -d --name ci_server --network net -e JOB {GPU_FLAGS} rig/rocm {SERVE}
        ! $d run --name ci_server rig/busybox true || exit 9
        {MEET}
        $d exec ci_server hsa-agents
        $d inspect -f 'named {{{{.Name}}}} on {{{{range $n, $_ := .NetworkSettings.Networks}}}}{{{{$n}}}} {{{{.Aliases}}}}{{{{end}}}}' ci_server
        echo listed $($d ps -f 'name=^/?ci_server$' -f network=net --format '{{{{.Names}}}}') $($d ps -l --format '{{{{.Names}}}}')
        echo peers $($d network inspect -f '{{{{len .Containers}}}}' net)
        echo served $($d run --rm --network container:ci_server rig/busybox wget -qO- 127.0.0.1:8000)
        $d cp ci_server:/w/index.html copied-$JOB; $d logs ci_server
        $d stop -t0 ci_server; $d rename ci_server old; $d rm old; $d network rm net
        """,
        users,
    )
    finish(cluster, *jobs)
    for at, job in enumerate(jobs):
        assert seen(job.output) == cluster.gpus(at, 1) and cluster.read(f"copied-{job.id}") == f"{job.id}\n"
        for line in ("named /ci_server on net [", "listed ci_server ci_server\n", "peers 1\n", f"served {job.id}\n"):
            assert line in job.output
    assert "net [ci_server" in jobs[1].output and f"job {jobs[0].id} of {users[0]} has a container" in jobs[1].output
    cluster.assert_nothing_left()


@pytest.mark.thorough
def test_jobs_that_start_at_once_each_get_their_own(cluster):
    cluster.write(
        "copy.sh",
        f"""#!/bin/bash -e
        docker ps >/dev/null; {MEET}
        /usr/bin/docker network create net; /usr/bin/docker run -d --name server --network net -e SLURM_JOB_ID rig/busybox sleep 300
        touch made-$SLURM_JOB_ID; until [ $(ls made-* | wc -l) = 4 ]; do sleep 0.05; done
        [ $(docker exec server sh -c 'echo $SLURM_JOB_ID') = $SLURM_JOB_ID ]
        [ $(docker network inspect -f '{{{{len .Containers}}}}' net) = 1 ]
        """,
    )
    finish(cluster, *(cluster.sbatch("aicrun exec --grace 0 -- ./copy.sh", ON_NODE) for _ in range(4)))
    cluster.assert_nothing_left()


@pytest.mark.thorough
@pytest.mark.parametrize("later", ["aicrun exec -- docker", "docker"])
def test_a_detached_name_is_mapped_only_if_every_later_call_goes_through_exec(cluster, later):
    start = "aicrun exec -- docker run -d --name server -e SLURM_JOB_ID rig/busybox sleep 300"
    lines = f"set -e; {start}\n{MEET}\n{later} exec server sh -c 'echo in $SLURM_JOB_ID'"
    first, second = copies(cluster, "", launch=lines)
    if later == "docker":
        assert exit_code(cluster, second) == 75 and f"job {first.id} of ci has a container server" in second.output
    else:
        finish(cluster, first, second)
        assert f"in {second.id}\n" in second.output


@pytest.mark.thorough
@needs_compose
@pytest.mark.parametrize("client", ["docker", "/usr/bin/docker"])
def test_two_stacks_with_a_named_network_do_not_share_it(cluster, client):
    stack(cluster, "networks: [aic]")
    peers = "docker network inspect -f 'peers {{range .Containers}}{{.Name}} {{end}}' aic"
    jobs = copies(
        cluster, f"{client} compose up -d; {MEET}; {client} compose up -d; {peers}; docker exec cache cat /w/index.html"
    )
    finish(cluster, *jobs)
    assert all(f"peers cache \n{job.id}\naicrun: removing" in job.output for job in jobs), [job.output for job in jobs]
    cluster.assert_nothing_left()
    assert "aic" not in cluster.sh("docker network ls")


@pytest.mark.parametrize(
    "start, named",
    [
        thorough(f"docker run -d --name server --network host -e JOB rig/busybox {SERVE}", "the host's network"),
        (f"docker run -d -p 8000:8000 -e JOB rig/busybox {SERVE}", "port 8000/tcp"),
        thorough(
            f"/usr/bin/docker run --rm -d -p 127.0.0.1:8000:8000 -e JOB rig/busybox {SERVE} || true", "port 8000/tcp"
        ),
        thorough(f"docker run -d --network host -e JOB rig/busybox {SERVE}", "the same detached command"),
        thorough(
            f"for p in 8000 $((9000 + JOB)); do docker run -d --name s$p -p $p:80 rig/busybox {SERVE} || :; done",
            "port 8000",
        ),
        thorough("docker network create --subnet 172.29.0.0/24 fixed", "its subnet"),
        thorough(
            f"docker network create own; docker network connect --alias api aic $(docker run -d --network own rig/busybox {SERVE})",
            "the name api",
        ),
        thorough("/usr/bin/docker compose -f volume.yaml up -d", "the volume stack_data", marks=needs_compose),
        thorough("docker compose up -d", "the host's network", marks=needs_compose),
        thorough("docker compose -f unnamed.yaml up -d", "a container stack-cache-1", marks=needs_compose),
        thorough("docker compose -f shared.yaml up -d", "the name cache on the network aic", marks=needs_compose),
    ],
)
def test_what_cannot_be_kept_apart_ends_the_second_job_with_75(cluster, start, named):
    cluster.sh("docker network create aic")
    stack(cluster, "networks: [aic]", external="true")
    cluster.sh("mv compose.yaml shared.yaml")
    stack(cluster, "volumes: [data:/data]")
    cluster.write("volume.yaml", cluster.read("compose.yaml") + "volumes: {data: {}}")
    stack(cluster, "network_mode: host")
    cluster.write("unnamed.yaml", cluster.read("compose.yaml").replace("container_name: cache, ", ""))
    first, second = copies(cluster, f"{start}\nif mkdir first; then {MEET}; fi")
    assert exit_code(cluster, second) == 75, second.output
    assert f"job {first.id} of ci has " in second.output and named in second.output
    finish(cluster, first)
    cluster.assert_nothing_left()


@pytest.mark.parametrize(
    ("line", "node"),
    [
        ("submit --retries 1 -- ./leg.sh", "node2"),
        thorough("run --retries 1 -- sbatch --wait -o leg.out ./leg.sh", "node2"),
        thorough("submit --retries 1 --exclude node2 -- ./leg.sh", "node1"),
    ],
)
def test_a_retry_prefers_another_node(cluster, line, node):
    """The test cluster's nodes share one engine, so only the first attempt starts the container."""
    start = "docker run -d --network host --name server rig/busybox sleep 300"
    first = cluster.sbatch(f"aicrun exec --grace 0 -- sh -c '{start}; {MEET}'", ON_NODE).await_output("up\n")
    cluster.write("leg.sh", f"#!/bin/sh\nhostname >>nodes; if mkdir tried; then {start}; fi")
    done = cluster.run(f"aicrun {line}")
    assert done.returncode == 0 and "the host's network" in done.stderr, done.stderr
    assert cluster.read("nodes").split() == ["node1", node]
    finish(cluster, first)
    cluster.assert_nothing_left()


@pytest.mark.thorough
def test_copies_that_only_run_on_the_hosts_network_are_left_alone(cluster):
    finish(cluster, *copies(cluster, f"docker run --network host -v $PWD:/w -w /w rig/busybox sh -c '{MEET}'"))


@pytest.mark.thorough
def test_a_script_may_fall_back_on_another_port(cluster):
    start = "docker run --rm -d -p $port:8000 rig/busybox sleep 300"
    finish(cluster, *copies(cluster, f"for port in 8000 8001; do {start} && break; done; {MEET}"))


def test_reserved_ports_differ_and_let_copies_share_the_hosts_network(cluster):
    serve = SERVE.replace("8000", "$AICRUN_PORT_1")
    text = f"""
        docker run -d --name server --network host -e JOB -e AICRUN_PORT_1 rig/busybox {serve}; {MEET}
        until busybox wget -qO- 127.0.0.1:$AICRUN_PORT_1; do sleep 0.05; done; echo $AICRUN_PORT_0 $AICRUN_PORT_1 ${{AICRUN_PORT_2-}}
    """
    jobs = copies(cluster, text, launch="aicrun exec --grace 0 --ports 2 -- ./copy.sh")
    finish(cluster, *jobs)
    answers = [job.output.partition("up\n")[2].partition("aicrun: removing")[0].split() for job in jobs]
    assert [words[0] for words in answers] == [job.id for job in jobs]
    assert len({port for words in answers for port in words[1:]}) == 4
    assert len(cluster.sh("aicrun submit --ports 3 -- env").split("AICRUN_PORT_")) == 4


@pytest.mark.parametrize(
    "holder, user, named",
    [
        thorough("busybox httpd -f -p 8000", "ci", r"pid \d+ \(busybox\) of ci in job {}"),
        thorough("busybox httpd -f -p 8000", "other", "an unknown process of other, perhaps in job {}"),
        (
            "aicrun exec -- docker run --network host --name web rig/busybox httpd -f -p 8000",
            "other",
            "container web from job {}",
        ),
    ],
)
def test_an_address_in_use_is_diagnosed_with_its_holder(cluster, holder, user, named):
    first = cluster.sbatch(holder, ON_NODE, user)
    until(lambda: cluster.sh("ss -Hltn 'sport = :8000'"))
    for program in ("sh -c 'echo listen 0.0.0.0:8000: EADDRINUSE; false'", "python3 -m http.server 8000"):
        done = cluster.run(f"aicrun submit -w node1 -- {program}")
        assert done.returncode == 1 and re.search(f"8000 (is taken )?by .*{named.format(first.id)}", done.stderr), (
            done.stderr
        )


@pytest.mark.parametrize("client, gate", [thorough("docker", "false"), ("/usr/bin/docker", "true")])
@pytest.mark.parametrize("unlabelled", [thorough("warn"), "refuse"])
def test_a_script_that_stops_all_has_each_judged_alone(cluster, client, gate, unlabelled):
    cluster.neighbour(container=True)
    cluster.sh(f"docker run -d --name colleague rig/busybox {STUBBORN}; docker create --name old rig/busybox sleep 300")
    cluster.write(
        "script",
        f"""#!/bin/sh -e
        docker run -d --name mine rig/busybox sleep 300; docker start old
        {client} ps -q | xargs {client} stop -t 0
        echo running $(docker ps --format '{{{{.Names}}}}' | sed 's/-[0-9a-f]*$//' | sort)
        """,
    )
    output = cluster.in_job(f"AICRUN_GATE={gate} AICRUN_UNLABELLED={unlabelled} aicrun exec -- ./script", ON_NODE)
    spared = "colleague " * (unlabelled == "refuse")
    assert f"running aicrun-guard aicrun-guard {spared}neighbour\n" in output and output.count("passed over") == 1
