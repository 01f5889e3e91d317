"""Private registries: a login serves one run's pulls, and a pull outlasts a hiccup of the network."""

import base64
import json

import pytest

from tests.rig.cluster import TOOLS

PRIVATE, FLAKY = "127.0.0.1:5002", "127.0.0.1:5004"
IMAGE = f"{PRIVATE}/app:1"
PASSWORD = "p@ss:w0rd-of-this-run"
AUTH = base64.b64encode(f"ci:{PASSWORD}".encode()).decode()
USERS = "ci:$2b$04$Gn4/13ggR5CtUGwNmjGGG.LdHqHrRKZI50SR.cCa3td0udM1V.xam"
LOGIN = f"AICRUN_REGISTRY_LOGIN=ci:{PASSWORD}@{PRIVATE}"
HERE = "aicrun exec --scheduler local --gpus 0"
# It relays to the registry. While the file `faults` has lines, a request whose path has the first one's word fails.
FLAKY_RELAY = f"""
import http.client, http.server, pathlib

class Relay(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        faults = pathlib.Path("faults")
        first, _, rest = faults.read_text().partition("\\n")
        if first and first in self.path:
            faults.write_text(rest)
            return self.send_error(503)
        link = http.client.HTTPConnection("{PRIVATE}")
        link.request(self.command, self.path, headers=self.headers)
        answer = link.getresponse()
        self.send_response_only(answer.status)
        for header in answer.getheaders():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(answer.read())
    do_HEAD = do_GET
    default_request_version = "HTTP/1.0"  # An engine tries TLS first, and must see that this is HTTP.

server = http.server.ThreadingHTTPServer(("127.0.0.1", 5004), Relay)
print("listening on 5004")
server.serve_forever()
"""


@pytest.fixture(autouse=True)
def registry(cluster):
    """A real one with a password, and an image that the engine lacks."""
    cluster.write("users", USERS)
    cluster.write(
        "registry.yml",
        f"version: 0.1\nstorage: {{filesystem: {{rootdirectory: store}}}}\nhttp: {{addr: '{PRIVATE}'}}\n"
        "auth: {htpasswd: {realm: rig, path: users}}",
    )
    cluster.spawn("exec docker-registry serve registry.yml", "other").await_output("listening on")
    cluster.write("pusher/config.json", json.dumps({"auths": {PRIVATE: {"auth": AUTH}}}))
    cluster.sh(
        f"docker import -c 'ENV PATH=/bin A=private HIP_VISIBLE_DEVICES=0' {cluster.dir}/image.tar {IMAGE}\n"
        f"docker --config pusher push {IMAGE}; docker rmi {IMAGE}; rm -r pusher"
    )


def files_with_the_login(cluster):
    """Look at all that the cluster has written: homes, the nodes' disks and memory, the scheduler's state and logs."""
    places = f"/home/ci /home/nfs /var/tmp /dev/shm /run/user {cluster.dir}/slurm {cluster.dir}/log {cluster.dir}/spur"
    return cluster.run(f"grep -rlsF -D skip -e {PASSWORD} -e {AUTH} {places}", "root").stdout.split()


def runner(cluster):
    """Return how a runner starts aicrun. Its credential helper has logins to two registries, and notes each question."""
    cluster.afterwards("rm -rf /home/other/runner")
    config = json.dumps({"auths": {PRIVATE: {}, "unneeded.invalid": {}}, "credsStore": "rig"})
    helper = f"""#!/bin/sh\necho $(cat) >>~/runner/asked; echo '{{"Username": "ci", "Secret": "{PASSWORD}"}}'"""
    cluster.write("/home/other/runner/docker-credential-rig", helper)
    cluster.write("/home/other/runner/config.json", config)
    cluster.sh("chown -R other /home/other/runner", "root")
    return f"export PATH=~/runner:$PATH DOCKER_CONFIG=~/runner AICRUN_STATE_DIR={cluster.state} AICRUN_HOST=head;"


@pytest.mark.also_on_nfs
def test_a_runners_login_serves_the_image_and_is_nowhere_on_disk_even_if_all_is_killed(cluster):
    line = f"exec aicrun submit --in-image docker://{IMAGE} -- sh -c 'env; echo started; sleep 300'"
    run = cluster.spawn(f"{runner(cluster)} {line}", "other")
    run.await_output("started")
    assert "A=private" in run.stdout and PASSWORD not in run.stdout and AUTH not in run.stdout
    assert cluster.read("/home/other/runner/asked") == f"{PRIVATE}\n"
    run.signal("KILL")
    cluster.kill_at_once("python")
    assert files_with_the_login(cluster) == []


@pytest.mark.thorough
def test_the_commands_own_pulls_have_it_by_name_by_path_in_tasks_and_in_jobs(cluster):
    cluster.write(
        "job",
        f"""
        #!/bin/sh -e
        docker pull -q {IMAGE}; docker rmi {IMAGE} >/dev/null
        /usr/bin/docker pull -q {IMAGE}; docker rmi {IMAGE} >/dev/null
        srun docker run --rm {IMAGE} sh -c 'echo $A'; env
        """,
    )
    done = cluster.run(f"{LOGIN} aicrun run -- sbatch --quiet --wait -o out job")
    assert done.returncode == 0 and "\nprivate\n" in cluster.read("out"), done.stderr + cluster.read("out")
    assert files_with_the_login(cluster) == []


@pytest.mark.thorough
def test_each_step_brings_the_logins_that_it_names(cluster):
    start = runner(cluster)
    step = f"{start} aicrun step --in {cluster.sh(f'{start} aicrun alloc', 'other').strip()}"
    cluster.write("hidden", f"docker pull {IMAGE}")
    done = cluster.run(f"{step} -- sh -c 'sh {cluster.cwd}/hid*'", "other")
    assert done.returncode == 1 and cluster.read("/home/other/runner/asked") == ""
    cluster.sh(
        f"export AICRUN_REGISTRIES={PRIVATE}; {step} -- sh -c 'sh {cluster.cwd}/hid*; docker rmi {IMAGE}'", "other"
    )
    assert cluster.sh(f"{step} -- docker run --rm {IMAGE} sh -c 'echo $A'", "other") == "private\n"
    assert files_with_the_login(cluster) == []


@pytest.mark.thorough
def test_a_login_that_waits_for_its_job_goes_with_a_cancel(cluster):
    run = cluster.spawn(f"{LOGIN} exec aicrun submit --hold --in-image {IMAGE} -- true")
    assert run.job and files_with_the_login(cluster) == [
        f"{cluster.state}/runs/{run.key}/secrets/{run.key}.logins.json"
    ]
    run.signal("KILL")
    cluster.assert_nothing_left()
    assert files_with_the_login(cluster) == []


@pytest.mark.thorough
@pytest.mark.new_docker
@pytest.mark.parametrize(
    ("pull", "gate"),
    [
        ("docker build -q .", "true"),
        ("docker compose pull", "false"),
        ("DOCKER_BUILDKIT=0 /usr/bin/docker build -q .", "true"),
        (f"sudo docker pull {IMAGE}", "true"),
    ],
)
def test_builds_compose_and_sudo_have_it(cluster, pull, gate):
    cluster.write("app/Dockerfile", f"FROM {IMAGE}\nENV B=1")
    cluster.write("app/compose.yaml", f"services: {{app: {{image: '{IMAGE}'}}}}")
    cluster.sh(f"cd app; {LOGIN} AICRUN_GATE={gate} {HERE} -- sh -c '{pull}'")
    assert files_with_the_login(cluster) == []


@pytest.mark.thorough
@pytest.mark.parametrize("runtime", ["podman", "apptainer"])
def test_podman_and_apptainer_have_it(cluster, runtime):
    if runtime == "apptainer" and not (TOOLS / "bin/apptainer").exists():
        pytest.skip("apptainer is not installed")
    cluster.change(
        "/etc/containers/registries.conf.d/rig.conf", f'[[registry]]\nlocation = "{PRIVATE}"\ninsecure = true'
    )
    left_out = "docker" if runtime == "podman" else "docker podman"
    cluster.sh(f"mkdir tools; ln -sf /usr/*bin/* /run/rig/bin/* tools; cd tools; rm {left_out}")
    start = "export PATH=$PWD/tools APPTAINER_NOHTTPS=1 APPTAINER_DISABLE_CACHE=1;"
    line = f"{HERE} --in-image '{PRIVATE}#app:1' -- sh -c 'echo $A'"
    done = cluster.run(f"{start} {line}")
    assert done.returncode == 125 and f"docker login {PRIVATE}" in done.stderr, done.stderr
    assert cluster.sh(f"{start} {LOGIN} {line}") == "private\n"
    own = f"podman pull {IMAGE}" if runtime == "podman" else f"apptainer pull app.sif docker://{IMAGE}"
    cluster.sh(f"{start} {LOGIN} {HERE} -- sh -c '{own}'")
    cluster.run(f"podman rmi {IMAGE}")
    # With GPUs, aicrun fetches the image before the client does, to read its masks.
    own = f"podman run --rm {IMAGE}" if runtime == "podman" else f"apptainer exec docker://{IMAGE}"
    done = cluster.run(f"{start} {LOGIN} aicrun exec --scheduler local --gpus 2 -- {own} sh -c 'echo $A'")
    assert done.stdout == "private\n" and "sees 1 of its 2 GPUs" in done.stderr, done.stderr
    cluster.run(f"podman rmi {IMAGE}")
    assert files_with_the_login(cluster) == []


def test_the_runs_login_comes_before_a_stale_one_of_the_nodes(cluster):
    cluster.write(
        "config/config.json", json.dumps({"auths": {PRIVATE: {"auth": "Y2k6c3RhbGU="}}, "credsStore": "none"})
    )
    before = cluster.read("config/config.json")
    cluster.sh(f"{LOGIN} DOCKER_CONFIG=$PWD/config {HERE} -- sh -c 'docker pull {IMAGE}'")
    assert cluster.read("config/config.json") == before


@pytest.mark.thorough
def test_a_stale_login_gives_way_to_the_nodes_or_to_the_commands_own(cluster):
    stale = f"AICRUN_REGISTRY_LOGIN=ci:stale@{PRIVATE} DOCKER_CONFIG=$PWD/config {HERE}"
    done = cluster.run(f"{stale} --in-image {IMAGE} -- true")
    assert done.returncode == 125 and "refused this run's login" in done.stderr, done.stderr
    cluster.sh(
        f"{stale} -- sh -ec 'docker login -u ci -p {PASSWORD} {PRIVATE}; docker pull {IMAGE}; docker rmi {IMAGE}'"
    )
    for client in ("docker", "/usr/bin/docker"):
        cluster.sh(f"{stale} -- sh -ec '{client} run --rm {IMAGE} true; docker rmi {IMAGE}'")
    cluster.sh(f"{stale} --in-image {IMAGE} -- true; rm -r config")


@pytest.mark.thorough
@pytest.mark.parametrize("way", [f"--in-image {FLAKY}/app:1 -- true", f"-- docker pull {FLAKY}/app:1"])
def test_a_pull_is_tried_again_in_place_until_the_tries_are_used_up(cluster, way):
    cluster.write("relay.py", FLAKY_RELAY)
    cluster.spawn("exec python3 -u relay.py", "other").await_output("listening on")
    line = f"AICRUN_REGISTRY_LOGIN=ci:{PASSWORD}@{FLAKY} {HERE} {way}"
    cluster.write("faults", "manifests\n" * 50, 0o666)
    done = cluster.run(f"AICRUN_PULL_RETRIES=1 {line}")
    assert done.returncode in (75, 1) and done.stderr.count("Retry 1 of 1") == 1 and "503" in done.stderr, done.stderr
    run = cluster.spawn(line)
    run.await_output("Retry 1 of 3")
    cluster.write("faults", "", 0o666)
    assert run.wait() == 0, run.stderr
