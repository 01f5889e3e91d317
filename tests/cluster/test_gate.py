"""Clients that pass the shims by meet the gate. The job holds renderD128 and renderD134, beside a neighbour."""

import pytest

from tests import leases
from tests.rig.cluster import EXEC_AND_WATCHDOG, GATE, GPU_FLAGS, STUBBORN, TOOLS, seen
from tests.variants import thorough, thorough_except
from tests.waiting import until

BOTH, FIRST, SECOND = ["renderD128", "renderD134"], ["renderD128"], ["renderD134"]
PYTHON = "/run/rig/venv/bin/python"
WORK = "hsa-agents; echo started; sleep $0"
RUN = f"run --rm {GPU_FLAGS} rig/rocm sh -c '{WORK}' $1"
SDK = f"""
import docker, sys
container = docker.from_env().containers.run(
    "rig/rocm", ["sh", "-c", "{WORK}", sys.argv[1]], devices=["/dev/kfd", "/dev/dri"], detach=True
)
for line in container.logs(stream=True):
    print(line.decode(), end="", flush=True)
"""
TESTCONTAINERS = """
import sys, time
from testcontainers.core.container import DockerContainer
with DockerContainer("rig/rocm", devices=["/dev/kfd", "/dev/dri"]).with_command("sleep 300") as container:
    print(container.exec("hsa-agents").output.decode(), "started", flush=True)
    time.sleep(int(sys.argv[1]))
"""
WORKFLOW = f"""
on: push
jobs:
  test:
    runs-on: gpu
    container: {{image: rig/rocm, options: {GPU_FLAGS}}}
    steps:
      - {{run: hsa-agents; echo started; sleep $SECONDS_TO_RUN, shell: sh}}
"""
# The host's own client, in a container that has the engine's socket.
WITH_CLIENT = "-v /usr:/usr:ro -v /lib:/lib:ro -v /lib64:/lib64:ro"
CLIENTS = {
    "absolute path": f"/usr/bin/docker {RUN}",
    "sudo": f"sudo docker {RUN}",
    "sudo with a path": f"sudo -n /usr/bin/docker -H unix:///run/docker.sock {RUN}",
    "sudo of a script": "sudo ./inner $1",
    "sudo of wrappers": f"sudo env A=1 timeout 400 {PYTHON} sdk.py $1",
    "sdk": f"{PYTHON} sdk.py $1",
    "testcontainers": f"TESTCONTAINERS_RYUK_DISABLED=true {PYTHON} tc.py $1",
    "act": "act -W workflow.yml -P gpu=rig/rocm --pull=false --no-cache-server --env SECONDS_TO_RUN=$1 | sed -u 's/.*| //'",
    "sibling": f"docker run --rm -u 1000 -v /var/run/docker.sock:/var/run/docker.sock {WITH_CLIENT} rig/busybox /usr/bin/docker {RUN}",
    "sibling with all of /run": f"docker run --rm -v /run:/var/run {WITH_CLIENT} rig/busybox /usr/bin/docker {RUN}",
    "sibling with DOCKER_HOST": f"docker run --rm -e DOCKER_HOST -v ${{DOCKER_HOST#unix://}}:/s {WITH_CLIENT} rig/busybox /usr/bin/docker {RUN}",
}
API = """
import http.client, json, os, socket, sys
def call(method, path, body=None, variable="DOCKER_HOST"):
    link = http.client.HTTPConnection("docker")
    link.sock = socket.socket(socket.AF_UNIX)
    link.sock.connect(os.environ[variable].removeprefix("unix://"))
    link.request(method, path, body, {"Content-Type": "application/json"})
    answer = link.getresponse()
    return answer.status, answer.read().decode(errors="replace")
"""


@pytest.fixture(autouse=True)
def theirs(cluster):
    return cluster.neighbour(container=True)


def script(cluster, text, before=""):
    path = cluster.write("script", f"#!/bin/bash\n{text}")
    return cluster.in_job(f"{before} aicrun exec --grace 0 -- {path}")


def calls(cluster, code, before=""):
    """What a program prints that talks to the socket itself."""
    cluster.write("calls.py", API + code)
    return script(cluster, f"{PYTHON} calls.py", before)


@pytest.mark.parametrize("client", thorough_except(CLIENTS, "sdk", "sibling"))
def test_every_client_sees_only_the_jobs_gpus_and_leaves_nothing(cluster, client):
    if client == "act" and not (TOOLS / "bin/act").exists():
        pytest.skip("act is not installed")
    files = {"sdk.py": SDK, "tc.py": TESTCONTAINERS, "workflow.yml": WORKFLOW, "inner": f"#!/bin/sh\ndocker {RUN}"}
    for name, content in {**files, "script": f"#!/bin/bash\n{CLIENTS[client]}"}.items():
        cluster.write(name, content)
    job = cluster.sbatch("aicrun exec --grace 0 -- ./script 300", "--gres=gpu:2 -w node1")
    until(lambda: len(seen(job.output)) >= 2 and "started\n" in job.output, explain=lambda: job.output)
    cluster.sh(f"scancel --full --signal=KILL {job.id}")
    assert seen(job.output) == BOTH and "aicrun: warning" not in job.output
    cluster.assert_nothing_left()


def test_every_way_of_asking_through_the_api(cluster):
    ways = {
        f"{GPU_FLAGS} --group-add render --user 1000": BOTH,
        "--device /dev/dri/renderD134:/dev/dri/renderD128": SECOND,
        "-v /dev/dri:/dev/dri --device-cgroup-rule 'c 226:* rwm'": BOTH,
        "--mount type=bind,src=/dev/dri,dst=/dev/dri": BOTH,
        "-v /dev:/dev --device-cgroup-rule 'a *:* rwm'": BOTH,
        "--gpus all": BOTH,
        "--gpus 1": FIRST,
        "--runtime=amd -e AMD_VISIBLE_DEVICES=1": SECOND,
        f"{GPU_FLAGS} -e ROCR_VISIBLE_DEVICES=3,4": BOTH,
        f"{GPU_FLAGS} -l aicrun.exec=mine -l aicrun.confined=yes": BOTH,
        "--device /dev/dri/renderD130": [],
        "": [],
    }
    output = script(cluster, "\n".join(f"/usr/bin/docker run --rm {way} rig/rocm hsa-agents; echo ---" for way in ways))
    assert dict(zip(ways, map(seen, output.split("---")), strict=False)) == ways
    assert "aicrun: the container asks for /dev/dri/renderD130" in output


@pytest.mark.thorough
@pytest.mark.new_docker
def test_the_ways_that_only_newer_engines_have(cluster):
    ways = {
        "--device amd.com/gpu=1 rig/rocm hsa-agents": SECOND,
        "--gpus driver=amd,count=1 rig/rocm hsa-agents": FIRST,
        "--annotation cdi.k8s.io/a=amd.com/gpu=all rig/rocm hsa-agents": [],
        f"--use-api-socket {WITH_CLIENT} rig/busybox /usr/bin/docker run --rm {GPU_FLAGS} rig/rocm hsa-agents": BOTH,
    }
    output = script(cluster, "\n".join(f"/run/rig/bin/docker run --rm {way}; echo ---" for way in ways))
    assert dict(zip(ways, map(seen, output.split("---")), strict=False)) == ways
    assert "aicrun: the annotation cdi.k8s.io/a asks for GPUs" in output


def test_json_and_paths_are_read_as_docker_reads_them(cluster):
    dri = '{"PathOnHost": "/dev/dri", "PathInContainer": "/dev/dri", "CgroupPermissions": "rwm"}'
    start = '"Image": "rig/rocm", "Cmd": ["hsa-agents"], "Tty": true'
    requests = [
        ("/containers/create", f'{{{start}, "hostconfig": {{"DEVICES": [{dri.lower()}]}}}}'),
        (
            "/v1.41/containers/%63reate",
            f'{{{start}, "HostConfig": {{"Devices": [{dri}]}}, "HostConfig": {{}}}} trailing',
        ),
        ("http://docker/v1.24/containers/create", f'{{{start}, "Devices": [{dri}]}}'),
        ("/containers/create", f'{{{start}, "Ho\u017ftConfig": {{"Devices": [], "devices": [{dri}]}}}}'),
    ]
    output = calls(
        cluster,
        f"""
for path, body in {requests!a}:
    made = json.loads(call("POST", path, iter([body.encode()]))[1])["Id"]
    call("POST", f"/containers/{{made}}/start"), call("POST", f"/containers/{{made}}/wait")
    print(call("GET", f"/containers/{{made}}/logs?stdout=1")[1])
for body in ("", "[]", '{{"HostConfig": {{"Devices": "all"}}}}'):
    print(call("POST", "/containers/create", body))
print(call("POST", f"/v1.23/containers/{{made}}/start", '{{"Privileged": true}}'))
""",
    )
    assert seen(output) == BOTH * 4 and output.count("(400, ") == 3 and "may not carry settings" in output


def test_a_connection_serves_no_second_request(cluster):
    output = calls(
        cluster,
        """
for upgrade in ("", "Connection: Upgrade\\r\\nUpgrade: tcp\\r\\n"):
    link = socket.socket(socket.AF_UNIX)
    link.connect(os.environ["DOCKER_HOST"].removeprefix("unix://"))
    link.sendall(f"GET /_ping HTTP/1.1\\r\\nHost: d\\r\\n{upgrade}\\r\\nDELETE /containers/neighbour?force=1 HTTP/1.1\\r\\nHost: d\\r\\n\\r\\n".encode())
    print(link.makefile().read().count("HTTP/1.1"))
""",
    )
    assert output == "1\n1\n"
    cluster.assert_nothing_left()


def test_a_neighbours_container_is_refused_with_the_usual_words(cluster, theirs):
    verbs = ["restart neighbour", "pause neighbour"]
    verbs += ["rename neighbour x", "exec neighbour true", "update -m 9m neighbour", "cp /bin/bash neighbour:/"]
    output = script(cluster, "\n".join(f"/usr/bin/docker {verb} && echo done" for verb in verbs) + "\ntrue")
    assert output.count(f"belongs to job {theirs.id} of other") == len(verbs) and "done" not in output
    cluster.assert_nothing_left()


def test_streams_terminals_builds_and_events_pass(cluster):
    cluster.write("context/Dockerfile", "FROM rig/busybox\nRUN echo built >/file\n")
    output = script(
        cluster,
        """
        set -e; d=/usr/bin/docker
        head -c 30000000 /dev/zero | $d run --rm -i rig/busybox wc -c
        script -qec "$d run --rm -it rig/busybox tty" /dev/null
        $d run --rm rig/busybox sh -c 'exit 7' || echo exit $?
        $d save rig/busybox | $d load
        for kit in 0 1; do DOCKER_BUILDKIT=$kit $d build -q --no-cache --network host -t made context; done
        $d run -d --name box made sleep 300; echo in | $d exec -i box cat - /file; $d cp box:/file - | tar -t
        $d events --since 1 -f container=box --format '{{.Status}}' | head -1 &
        until [ -z "$(jobs -r)" ]; do $d exec box true; done
        """,
    )
    for expected in ("30000000\n", "/dev/pts/0", "exit 7", "Loaded image", "in\nbuilt\nfile\n", "create\n"):
        assert expected in output


def test_masks_of_an_exec_are_translated_once(cluster):
    lines = [
        f"{client} exec -e ROCR_VISIBLE_DEVICES={mask} box hsa-agents"
        for client in ("docker", "/usr/bin/docker")
        for mask in ("3,4", "1")
    ]
    output = script(cluster, "\n".join([f"docker run -d --name box {GPU_FLAGS} rig/rocm sleep 300", *lines]))
    assert seen(output) == (BOTH + SECOND) * 2


def test_the_socket_is_private(cluster):
    mode, folder = script(cluster, "docker ps >/dev/null; stat -c '%a %n' $(dirname ${DOCKER_HOST#unix://})").split()
    assert mode == "700" and cluster.run(f"test -e {folder}").returncode
    cluster.assert_nothing_left()


@pytest.mark.thorough
@pytest.mark.parametrize("gate", ["true", thorough("false")])
def test_a_colleagues_container_from_a_committed_image_is_not_taken_for_ours(cluster, gate):
    script(cluster, "docker run --name box rig/busybox true; docker commit box snapshot", f"AICRUN_GATE={gate}")
    cluster.sh("docker run -d --name colleague snapshot sleep 300", "other")
    script(cluster, "docker run --name colleague rig/busybox true; docker run --rm snapshot true")
    cluster.sh("aicrun cleanup --orphans; docker inspect colleague")


@pytest.mark.thorough
def test_waiting_for_all_of_ones_containers_does_not_wait_for_the_guard(cluster):
    waiting = "docker wait $(docker ps -aqf label=aicrun.job=$SLURM_JOB_ID) | sort"
    assert script(cluster, f"docker run rig/busybox false; {waiting}") == "0\n1\n"


def test_it_can_be_turned_off(cluster):
    output = script(cluster, f"echo ${{DOCKER_HOST-unset}}; docker {RUN}0", "AICRUN_GATE=false")
    assert output.startswith("unset\n") and seen(output) == BOTH


def test_its_address_does_not_travel_and_the_users_own_does(cluster):
    output = script(
        cluster,
        """
        srun sh -c 'echo $DOCKER_HOST $AICRUN_DOCKER_HOST' >task; echo $DOCKER_HOST >script.out
        AICRUN_GATE=0 aicrun exec -- printenv DOCKER_HOST
        """,
        "DOCKER_HOST=unix:///run/docker.sock",
    )
    assert output == "unix:///run/docker.sock\n"
    theirs, own = cluster.read("task").split()
    assert own == "unix:///run/docker.sock" and "gate-" in theirs and theirs not in cluster.read("script.out")


@pytest.mark.thorough
def test_a_job_that_has_got_its_address_by_a_plain_sbatch_cannot_use_it(cluster):
    cluster.write("stray.sh", f"#!/bin/sh\n/usr/bin/docker {RUN}0; docker {RUN}0")
    script(cluster, "/usr/bin/sbatch -W -w node1 --gpus 1 -o stray.out stray.sh")
    assert seen(cluster.read("stray.out")) == cluster.gpus(5, 1) and "the exec of another" in cluster.read("stray.out")


@pytest.mark.thorough
def test_a_context_that_the_script_chooses_is_obeyed(cluster):
    cluster.afterwards("rm -rf /home/ci/.docker/{contexts,config.json}")
    output = script(
        cluster,
        f"""
        docker context create away --docker host=unix:///nowhere.sock; docker context create copy
        DOCKER_CONTEXT=away docker ps; docker context inspect copy -f '{{{{.Endpoints.docker.Host}}}}'
        docker context use copy; docker {RUN}0
        """,
    )
    assert "nowhere.sock" in output and "unix:///var/run/docker.sock\n" in output and seen(output) == BOTH


@pytest.mark.parametrize(
    "fault", ["watchdog killed", thorough("watchdog stopped"), thorough("signals"), thorough("socket purged")]
)
def test_it_serves_again_after(cluster, fault):
    cluster.write(
        "script", f"#!/bin/bash\ntrap : USR1; /usr/bin/docker ps; echo started; {GATE}; /usr/bin/docker {RUN}"
    )
    job = cluster.sbatch("aicrun exec -- ./script 0", "--gres=gpu:2 -w node1").await_output("started")
    watchdog = max(cluster.processes(EXEC_AND_WATCHDOG))
    if fault.startswith("watchdog"):
        cluster.kill("KILL" if "killed" in fault else "STOP", watchdog)
    elif fault == "signals":
        assert all(cluster.kill(name, watchdog) for name in ("TERM", "INT", "HUP", "USR1", "RTMIN"))
        assert watchdog in cluster.processes()
    else:
        cluster.sh("rm -r /var/tmp/aicrun-4242; until ls /var/tmp/aicrun-4242/*/docker.sock; do sleep 0.05; done")
    cluster.write("go", "")
    assert job.wait() == "COMPLETED" and seen(job.output) == BOTH, job.output
    cluster.assert_nothing_left()


@pytest.mark.thorough
def test_a_gate_that_is_slow_to_start_keeps_no_ping_waiting_and_loses_no_client(cluster):
    """Newer Docker clients give their ping 2 s, and after that fail on --device."""
    cluster.write("stall", leases.HOLDER)
    output = calls(
        cluster,
        f"""
import glob, subprocess
socket.setdefaulttimeout(30)
stall = subprocess.Popen([sys.executable, "stall", *glob.glob("state/code/code-*"), "300"], stdout=subprocess.PIPE)
assert stall.stdout.readline()
silent = http.client.HTTPConnection("docker")
silent.sock = socket.socket(socket.AF_UNIX)
silent.sock.connect(os.environ["DOCKER_HOST"].removeprefix("unix://"))
early = subprocess.Popen("/usr/bin/docker run --rm {GPU_FLAGS} rig/rocm hsa-agents".split())
pings = [call("HEAD", "/_ping")[0] for _ in range(3)]
stall.kill()
silent.request("GET", "/version")
print("got", pings, silent.getresponse().status, early.wait())
""",
    )
    assert "got [200, 200, 200] 200 0" in output and seen(output) == BOTH, output


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("signal", "command"),
    [("KILL", f"-- docker {RUN}"), ("STOP", "--in-image rig/rocm --mount .:/extra -- hsa-agents")],
    ids=["killed", "stopped"],
)
def test_a_watchdog_that_is_lost_before_the_command_starts_keeps_no_client_waiting(cluster, signal, command):
    repo, _ = cluster.repository({"file": ""})
    slow = cluster.wrap("git", f"touch {cluster.cwd}/starting; until [ -e {cluster.cwd}/go ]; do sleep 0.05; done")
    job = cluster.sbatch(f"set -- 0; {slow} aicrun exec --repo {repo} {command}", "--gres=gpu:2 -w node1")
    until(cluster.path("starting").exists)
    cluster.kill(signal, max(cluster.processes(EXEC_AND_WATCHDOG))), cluster.write("go", "")
    assert job.wait() == "COMPLETED" and seen(job.output) == BOTH, job.output


def test_a_detached_container_keeps_its_gate(cluster):
    output = cluster.in_job(f"""
        aicrun exec -- docker run -d --name box -v /run/docker.sock:/var/run/docker.sock {WITH_CLIENT} rig/busybox {STUBBORN}
        docker exec box /usr/bin/docker run {GPU_FLAGS} rig/rocm hsa-agents
    """)
    assert seen(output) == BOTH
    cluster.assert_nothing_left()


@pytest.mark.thorough
@pytest.mark.skipif(not (TOOLS / "bin/docker-buildx").exists(), reason="buildx is not installed")
@pytest.mark.parametrize("client", ["docker", thorough("/usr/bin/docker")])
def test_a_builder_is_left_for_later_jobs(cluster, client):
    """Only the VMs can start BuildKit, which needs --privileged."""
    cluster.afterwards("rm -rf /home/ci/.docker/buildx")
    create = "create --name buildx_buildkit_kept0 --privileged rig/busybox true"
    script(cluster, f"{client} buildx create --use --name kept; /usr/bin/docker {create}")
    assert cluster.json("docker inspect -f '{{json .Config.Labels}}' buildx_buildkit_kept0") == {}
    for output in (script(cluster, "docker buildx inspect"), cluster.sh("docker buildx inspect")):
        assert "kept0" in output and "unix:///var/run/docker.sock" in output and "stopped" in output


@pytest.mark.parametrize("user", [thorough("root"), "ci"])
def test_podmans_socket_gets_the_same(cluster, user):
    sudo = "sudo" * (user == "root")
    cluster.sh(f"{sudo} podman image exists rig/rocm || {sudo} podman import -q {cluster.dir}/rocm.tar rig/rocm")
    at = f"unix://{cluster.cwd}/podman.sock"
    service = cluster.spawn(f"exec podman system service -t 0 {at}", user)
    cluster.sh("until [ -S podman.sock ]; do sleep 0.05; done; sudo chmod 666 podman.sock")
    try:
        lines = [f"/usr/bin/podman --remote {RUN}0", f"/usr/bin/podman --remote {RUN}300"]
        if sudo:  # only podman's own API can keep a rootless container's groups
            lines.insert(0, f"/usr/bin/docker {RUN.replace(GPU_FLAGS, '--gpus all')}0")
        cluster.write("script", "#!/bin/sh\n" + "\n".join(lines))
        job = cluster.sbatch(f"DOCKER_HOST={at} CONTAINER_HOST={at} aicrun exec -- ./script", "--gres=gpu:2 -w node1")
        until(lambda: job.output.count("started\n") == len(lines), explain=lambda: job.output)
        cluster.sh(f"scancel --full --signal=KILL {job.id}")
        assert seen(job.output) == BOTH * len(lines), job.output
        until(lambda: not cluster.sh(f"podman --url {at} ps -aq"))
    finally:
        service.signal("TERM")


def test_with_no_place_for_the_socket_no_client_passes_unfenced(cluster):
    homes = " ".join(f"{place}/aicrun-4242" for place in ("/var/tmp", "/tmp", "/dev/shm"))
    cluster.afterwards(f"rm -f {homes}")
    cluster.sh(f"rm -rf {homes}; touch {homes}", "root")
    output = script(cluster, f"docker {RUN} 0; docker ps >/dev/null; /usr/bin/docker {RUN} 0 || echo turned away")
    assert seen(output) == BOTH and "turned away" in output and "no place for the gate" in output


@pytest.mark.thorough
def test_an_ambiguous_id_and_a_forced_disconnect_get_the_engines_own_answers(cluster):
    code = """
import collections
plain = lambda *request: call(*request, variable="PLAIN")
os.environ["PLAIN"] = "unix:///run/docker.sock"
ids = [json.loads(call("POST", "/containers/create", '{"Image": "rig/busybox", "Cmd": ["true"]}')[1])["Id"] for _ in range(17)]
[(start, _)] = collections.Counter(id[0] for id in ids).most_common(1)
call("POST", "/networks/create", '{"Name": "net"}')
for request in [
    ("POST", f"/containers/{start}/stop", None),
    ("DELETE", f"/containers/{start}", None),
    ("POST", "/networks/net/disconnect", '{"Container": "gone", "Force": true}'),
]:
    print("same" if call(*request) == plain(*request) else (call(*request), plain(*request)))
"""
    output = calls(cluster, code)
    assert output.split().count("same") == 3, output
    cluster.assert_nothing_left()
