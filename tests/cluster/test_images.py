"""--in-image: what the command finds there, and how images arrive and leave."""

import re

import pytest

from tests.rig.cluster import GATE, TOOLS, seen
from tests.rig.runner import GITHUB, assignments
from tests.variants import thorough
from tests.waiting import until

REGISTRY = "127.0.0.1:5000"
LOOK = """#!/bin/sh
hsa-agents
echo "user $(id -u) $(id -un) in $PWD of job $SLURM_JOB_ID with $GIVEN${HIDDEN}"
touch "$HOME/file" made "$AICRUN_ARTIFACTS/file" /dev/shm/in-image && cat /extra/file && ! touch /extra/file 2>/dev/null
"""
# It answers /v2/STATUS/... with that status, and with a registry's own error if the name asks for that.
FAILING_REGISTRY = """
import http.server, json, sys

class Registry(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        status = int(self.path.split("/")[2] or 200)
        code, message = ("DENIED", "denied") if status == 403 else ("TOOMANYREQUESTS", "slow down")
        self.send_response(status)
        self.send_header("Content-Type", "application/json" if "explained" in self.path else "text/plain")
        self.end_headers()
        if self.command == "GET" and "explained" in self.path:
            self.wfile.write(json.dumps({"errors": [{"code": code, "message": message}]}).encode())
    do_HEAD = do_GET
    default_request_version = "HTTP/1.0"  # An engine tries TLS first, and must see that this is HTTP.

server = http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Registry)
print("listening on", sys.argv[1])
server.serve_forever()
"""


def images(cluster):
    return set(cluster.sh("docker images --format {{.Repository}} | grep -v guard").split())


@pytest.fixture
def registry(cluster):
    """A real one, with an image that the engine lacks."""
    settings = f"version: 0.1\nstorage: {{filesystem: {{rootdirectory: store}}}}\nhttp: {{addr: '{REGISTRY}'}}\n"
    cluster.write("registry.yml", settings)
    server = cluster.spawn("exec docker-registry serve registry.yml", "other")
    server.await_output("listening on")
    name = f"{REGISTRY}/app"
    cluster.sh(
        f"docker import -c 'ENV PATH=/bin A=1' {cluster.dir}/image.tar {name}; docker push {name}; docker rmi {name}"
    )
    return server


@pytest.mark.also_on_nfs
def test_the_command_has_its_gpus_folders_identity_and_variables(cluster):
    cluster.neighbour()
    cluster.write("data/file", "mounted\n")
    repo, _ = cluster.repository({"look": f"{LOOK}echo $(cat /proc/1/comm) $(stat -c %u made); df -k /dev/shm; exit 3"})
    flags = f"--gpus 2 -w node1 --repo {repo} --in-image rig/rocm --env GIVEN --mount {cluster.cwd}/data:/extra:ro"
    done = cluster.run(f"GIVEN=value HIDDEN=1 aicrun submit {flags} -- ./look")
    assert done.returncode == 3 and seen(done.stdout) == cluster.gpus(3, 2), done.stdout + done.stderr
    assert re.search(r"user 4242 ci in \S+/worktrees/\S+ of job \d+ with value\nmounted\ndocker-init 4242", done.stdout)
    assert int(re.search(r"shm +(\d+)", done.stdout)[1]) > 65536 and "warning" not in done.stderr
    assert cluster.run("ls /dev/shm/in-image").returncode
    cluster.assert_nothing_left()


@pytest.mark.cluster(constrain="no")
@pytest.mark.parametrize("runtime", ["podman", "apptainer"])
def test_without_docker_another_runtime_takes_the_same_archive(cluster, runtime):
    if runtime == "apptainer" and not (TOOLS / "bin/apptainer").exists():
        pytest.skip("apptainer is not installed")
    cluster.neighbour()
    cluster.write("data/file", "mounted\n")
    cluster.write("look", LOOK)
    left_out = "docker" if runtime == "podman" else "docker podman"
    cluster.sh(
        f"docker save -o image.tar rig/rocm; mkdir tools; ln -sf /usr/*bin/* /run/rig/bin/* tools; cd tools; rm {left_out}"
    )
    line = "aicrun exec --in-image image.tar --env GIVEN --mount data:/extra:ro -- ./look"
    output = cluster.in_job(f"export PATH=$PWD/tools GIVEN='$(value)' HIDDEN=1; {line}; {line}")
    assert seen(output) == cluster.gpus(3, 2) * 2 and len(re.findall("aicrun: (loading|converting)", output)) == 1
    assert re.search(rf"user 4242 ci in {cluster.cwd} of job \d+ with \$\(value\)\nmounted\n", output)
    assert cluster.path("made").stat().st_uid == 4242
    assert "removed the image" in cluster.sh("srun -w node1 aicrun cleanup --orphans --older-than 0")


def test_a_docker_that_was_chosen_and_is_down_does_not_give_way_to_podman(cluster):
    line = "DOCKER_HOST=unix://$PWD/none.sock aicrun exec --in-image localhost/none -- true 2>&1 || echo code $?"
    output = cluster.in_job(line)
    assert "code 75" in output and "none.sock" in output, output


def test_other_tools_files_in_the_folder_of_images_stay(cluster):
    cluster.sh("aicrun exec --scheduler local --gpus 0 -- true")
    theirs = [cluster.write(f"{cluster.state}/images/{name}", "theirs") for name in ("app.sif", "index.json")]
    cluster.sh("aicrun cleanup --orphans --older-than 0")
    assert [cluster.read(path) for path in theirs] == ["theirs", "theirs"]


def test_a_dry_run_prints_the_line_and_root_a_terminal_and_rdma_are_there_on_request(cluster):
    cluster.afterwards("rm -r /dev/infiniband")
    cluster.sh("mkdir /dev/infiniband; mknod -m 666 /dev/infiniband/uverbs0 c 1 3", "root")
    flags = "--in-image rig/busybox --as-root --engine-option '--hostname mine'"
    line = cluster.in_job(f"aicrun exec --dry-run {flags} -- true")
    assert re.search(
        r"docker run .*renderD\d+ .*--cpuset-cpus.*--ulimit=memlock=.*--hostname mine rig/busybox true", line
    )
    cluster.write("inner", f"aicrun exec {flags} -- sh -c 'id -u; hostname; tty; ls /dev/infiniband'")
    output = cluster.in_job("script -qec 'sh inner' /dev/null")
    assert re.search(r"0\s+mine\s+/dev/pts/0\s+\S*uverbs0", output), output


def test_an_allocations_steps_share_one_container(cluster):
    cluster.neighbour()
    cluster.write("tree/file", "")
    key = cluster.sh("aicrun alloc --gpus 2 -w node1 --grace 1 --send tree --in-image rig/rocm").strip()
    step = f"AICRUN_IN={key} GIVEN=value aicrun step"
    cluster.write("first", "echo $GIVEN >/tmp/note; sleep 301 >/dev/null 2>&1 &\nfalse | true\necho went on")
    first = cluster.run(f"{step} --env GIVEN first")
    assert (first.returncode, first.stdout) == (1, "")
    stubborn = "sh -c 'trap \"\" TERM; sleep 302; true'"
    assert cluster.run(f"{step} --timeout 3 -- {stubborn}").returncode == 124
    output = cluster.sh(f"{step} -- sh -c 'cat /tmp/note file; hsa-agents; ps -o args'")
    assert output.startswith("value\n") and seen(output) == cluster.gpus(3, 2)
    assert "sleep 301" in output and "sleep 302" not in output
    cluster.sh(f"aicrun cleanup --run {key}")
    cluster.assert_nothing_left()


@pytest.mark.thorough
def test_a_step_that_is_ended_in_an_image_goes_no_further_and_its_worker_may_save(cluster):
    # In /proc/*, a child whose pid has more digits comes before its parent. GNU's timeout makes a process group.
    saving = 'trap "" TERM; sleep 0.3; echo saved >>notes; exit'
    cluster.write("tree/worker", f"trap '{saving}' TERM; echo ready; sleep 300 & wait")
    cluster.write("plain", "until [ $(sh -c 'echo $$') -gt 999 ]; do :; done; sh worker; echo went on >>notes")
    cluster.write("grouped", "/host/timeout 300 sh worker; echo went on >>notes")
    image = "--in-image rig/rocm --mount /usr/bin/timeout:/host/timeout:ro"
    key = cluster.sh(f"aicrun alloc --gpus 0 --grace 10 --send tree {image}").strip()
    for script in ("plain", "grouped"):
        run = cluster.spawn(f"exec aicrun step --in {key} {script}")
        run.await_output("ready")
        run.signal("TERM")
        assert run.wait() == 143
    assert cluster.sh(f"aicrun step --in {key} -- cat notes") == "saved\nsaved\n"
    cluster.sh(f"aicrun cleanup --run {key}")
    cluster.assert_nothing_left()


@pytest.mark.thorough
def test_eight_jobs_that_start_together_pull_once(cluster, registry):
    line = f"aicrun submit -w node1 --oversubscribe --in-image {REGISTRY}/app -- sh -c 'echo started; {GATE}'"
    pushed = len(registry.stdout)
    runs = [cluster.spawn(f"exec {line}") for _ in range(8)]
    until(lambda: all("started" in run.stdout for run in runs), 120, lambda: [run.stderr for run in runs])
    cluster.write("go", "")
    assert [run.wait() for run in runs] == [0] * 8 and sum("pulling" in run.stderr for run in runs) == 1
    assert len(re.findall(r'"HEAD \S+/manifests/latest', registry.stdout[pushed:])) == 1


def test_only_what_aicrun_has_brought_leaves_and_only_when_unused(cluster, registry):
    name, ours = f"{REGISTRY}/app", "aicrun exec --scheduler local --gpus 0"
    cluster.sh("docker save -o known.tar rig/busybox")
    cluster.sh(
        f"{ours} --in-image {name} -- true; {ours} --in-image known.tar -- true; {ours} --in-image rig/rocm -- true"
    )
    cluster.sh(f"aicrun cleanup --orphans; {ours} -- true")
    assert images(cluster) == {name, "rig/busybox", "rig/rocm"}
    cluster.sh(f"AICRUN_KEEP_IMAGES=0.001 {ours} -- true")
    assert images(cluster) == {"rig/busybox", "rig/rocm"}
    aged = f"{ours} --in-image {name} -- true; touch -d '8 days ago' {cluster.state}/images/*"
    for gate in ("true", "false"):
        cluster.sh(f"{aged}; AICRUN_GATE={gate} {ours} -- docker run --rm --pull never {name} true")
        assert name in images(cluster)
    for meanwhile in (f"docker rmi {name}; docker pull {name}", f"docker tag {name} mine"):
        cluster.sh(f"docker rmi -f {name}; {ours} --in-image {name} -- true; {meanwhile}")
        cluster.sh("aicrun cleanup --orphans --older-than 0")
        assert name in images(cluster)


@pytest.mark.parametrize("packer", [thorough("cat"), "gzip", thorough("xz"), thorough(f"{TOOLS}/bin/zstd")])
def test_an_archive_is_loaded_once_and_removed_by_cleanup(cluster, packer):
    made = f"docker import -c 'ENV PATH=/bin A=2' {cluster.dir}/image.tar saved"
    cluster.sh(f"{made}; docker save saved | {packer} >image.tar; docker rmi saved")
    line = f"PATH=$PATH:{TOOLS}/bin aicrun submit -w node1 --in-image ./image.tar -- sh -c 'echo $A'"
    done = cluster.run(f"{line}; {line}")
    assert done.stdout == "2\n2\n" and done.stderr.count("aicrun: loading") == 1, done.stderr
    assert "removed the image saved:latest" in cluster.sh("aicrun cleanup --orphans --older-than 0")
    assert "saved" not in images(cluster)


@pytest.mark.thorough
def test_a_load_neither_takes_nor_adopts_somebodys_tag(cluster):
    made = f"docker import -c 'ENV PATH=/bin A={{}}' {cluster.dir}/image.tar app"
    cluster.sh(f"{made.format(3)}; docker save -o app.tar app; docker rmi app; {made.format(4)}")
    run = "aicrun exec --scheduler local --gpus 0 --in-image app.tar -- sh -c 'echo $A'"
    assert cluster.sh(f"{run}; docker run --rm app sh -c 'echo $A'") == "3\n4\n"
    cluster.sh(f"docker tag $(docker images -qf dangling=true | head -1) mine; touch app.tar; {run}")
    cluster.sh("aicrun cleanup --orphans --older-than 0")
    assert {"app", "mine"} <= images(cluster)


def test_a_batch_script_runs_in_the_image_from_wherever_it_is(cluster):
    cluster.write("job.sh", "#!/bin/sh\n#SBATCH --gpus 1\nhsa-agents")
    line = "aicrun submit --in-image rig/rocm --"
    assert len(seen(cluster.sh(f"{line} job.sh; mkdir below; cd below; {line} ../job.sh"))) == 2


@pytest.mark.thorough
def test_of_an_images_troubles_only_a_full_disk_counts_against_the_node(cluster, registry):
    cluster.write("junk.tar", "junk")
    for image, (code, words) in {
        f"{REGISTRY}/nothing": (125, "there is no such image"),
        "NOT/a name": (125, "there is no such image"),
        "missing.tar": (125, "there is no /"),
        "junk.tar": (125, "no archive of an image"),
        "127.0.0.1:5001/app": (75, "the registry cannot be reached"),
    }.items():
        done = cluster.run(f"AICRUN_PULL_RETRIES=0 aicrun submit -w node1 --in-image '{image}' -- true")
        assert done.returncode == code and words in done.stderr, done.stderr
    assert cluster.json("aicrun nodes --json")["nodes"] == []
    full = cluster.wrap("docker", '[ "$1" != pull ] || { echo "write /layer: no space left on device" >&2; exit 1; }')
    done = cluster.run(f"{full} aicrun submit -w node1 --in-image {REGISTRY}/app -- true")
    assert done.returncode == 75 and "likely cause (node): the disk" in done.stderr
    assert cluster.json("aicrun nodes --json")["nodes"][0]["node_failures"] == 1


def test_a_pull_that_is_refused_says_where_to_log_in_and_a_busy_registry_is_75(cluster, registry):
    private, failing = "127.0.0.1:5002", "127.0.0.1:5003"
    cluster.write("users", "ci:$2b$04$GRi36EhypgPh7SxKvgUzxeMOPxH6a.4GOYhF1hyIuJg7n.H2/OcZq")  # The password is secret.
    login = "auth: {htpasswd: {realm: rig, path: users}}"
    cluster.write("private.yml", cluster.read("registry.yml").replace(REGISTRY, private) + login)
    cluster.write("failing.py", FAILING_REGISTRY)
    for server in ("docker-registry serve private.yml", "python3 -u failing.py 5003"):
        cluster.spawn(f"exec {server}", "other").await_output("listening on")
    cluster.write("config/config.json", f'{{"credHelpers": {{"{private}": "rig"}}}}')
    cluster.write("bin/docker-credential-rig", """#!/bin/sh\nprintf '{"Username": "ci", "Secret": "%s"}' "$WORD"\n""")
    helper = "PATH=$PWD/bin:$PATH DOCKER_CONFIG=$PWD/config WORD="
    expected = {
        ("", f"{private}/app"): (125, f"docker login {private}"),
        (f"{helper}wrong", f"{private}/app"): (125, f"docker login {private}"),
        (f"{helper}secret", f"{private}/app:503"): (125, "failed: there is no such image"),
        (f"{helper}secret", f"{private}/app"): (0, "pulling"),
        **{("", f"{failing}/{name}"): (125, f"docker login {failing}") for name in ("401", "403", "403/explained")},
        **{("", f"{failing}/{name}"): (75, "the registry cannot") for name in ("429/explained", "500", "503/denied")},
    }
    for (variables, image), (code, words) in expected.items():
        line = f"AICRUN_PULL_RETRIES=0 aicrun exec --scheduler local --gpus 0 --in-image {image} -- true"
        done = cluster.run(f"{variables} {line}")
        assert done.returncode == code and words in done.stderr, done.stderr


@pytest.mark.thorough
@pytest.mark.cluster(plugin="host")
def test_a_pull_or_load_that_the_sites_plugin_denies_is_125(cluster):
    cluster.write("app.tar", "junk")
    cluster.change("/etc/docker/denied", "/images/create /images/load")
    for image in (f"{REGISTRY}/app", "app.tar"):
        done = cluster.run(f"aicrun exec --scheduler local --gpus 0 --in-image {image} -- true")
        assert done.returncode == 125 and "denied by plugin rig-authz" in done.stderr, done.stderr


@pytest.mark.thorough
@pytest.mark.new_docker
def test_an_archive_that_fits_but_cannot_be_unpacked_is_tried_on_each_node_and_is_not_left(cluster):
    cluster.sh(
        f"cp {cluster.dir}/image.tar big.tar; head -c 24M /dev/zero >zeros; tar -rf big.tar zeros\n"
        "docker import -c 'ENV PATH=/bin' big.tar big; docker save -o app.tar big; docker rmi big"
    )
    disk = "store/io.containerd.snapshotter.v1.overlayfs/snapshots"
    cluster.mount(disk, "size=16m")
    here = cluster.cwd
    services = (
        f"containerd --config {cluster.dir}/containerd.toml --root {here}/store --state {here}/c --address {here}/c.sock",
        f"dockerd --containerd {here}/c.sock --data-root {here}/d --exec-root {here}/e --pidfile {here}/d.pid"
        f" -H unix://{here}/d.sock --iptables=false --ip6tables=false --ip-forward=false --bridge=none",
    )
    small = f"export DOCKER_HOST=unix://{here}/d.sock"
    for service, is_up in zip(services, ("test -S c.sock", f"{small}; docker ps"), strict=True):
        pid = cluster.spawn(f"exec {service}", "root").pid
        cluster.afterwards(f"kill {pid}; while kill -0 {pid}; do sleep 0.05; done")
        until(lambda is_up=is_up: cluster.run(is_up).returncode == 0)

    done = cluster.run(f"{small}; aicrun submit --in-image ./app.tar -- true")
    assert done.returncode == 75 and done.stderr.count("Error unpacking") == 2, done.stderr
    assert [node["node_failures"] for node in cluster.json("aicrun nodes --json")["nodes"]] == [1, 1]
    assert cluster.sh(f"{small}; docker images -q big") == ""

    assert "Error unpacking" in cluster.sh(f"{small}; docker load -i app.tar")  # As a run that was killed leaves it.
    run = f"{small}; aicrun exec --scheduler local --gpus 0 --in-image ./app.tar -- true"
    done = cluster.run(run)
    assert done.returncode == 75 and "the disk is full" in done.stderr, done.stderr
    cluster.sh(f"mount -o remount,size=128m {disk}", "root")
    done = cluster.run(f"{run} && {run}")
    assert done.returncode == 0 and done.stderr.count("aicrun: loading") == 1, done.stderr


def test_artifacts_go_with_a_last_stage_that_passes_or_with_age(cluster):
    def stage(run, flags):
        variables = assignments(GITHUB | {"GITHUB_RUN_ID": run})
        cluster.run(f"{variables} aicrun submit {flags}")
        cluster.assert_nothing_left()
        return sorted(path.name for path in cluster.path(f"{cluster.state}/artifacts").iterdir())

    as_root = "--in-image rig/busybox --as-root -- sh -c 'mkdir $AICRUN_ARTIFACTS/a; touch $AICRUN_ARTIFACTS/a/b'"
    assert stage("1", as_root) == ["team_app-1"]
    assert stage("1", "--drop-artifacts -- false") == ["team_app-1"]
    assert stage("2", "-- true") == ["team_app-1", "team_app-2"]
    cluster.sh(f"touch -d '31 days ago' {cluster.state}/artifacts/team_app-2")
    assert stage("1", "--drop-artifacts -- true") == []


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("ending", "kept"),
    [
        ("aicrun cleanup --run $AICRUN_IN", []),
        thorough("scancel --me; aicrun logs -f $AICRUN_IN", ["team_app-1"]),
        ("aicrun step -- false; aicrun cleanup --run $AICRUN_IN", ["team_app-1"]),
    ],
    ids=["passed", "lost", "failed"],
)
def test_an_allocation_drops_artifacts_only_if_it_has_passed(cluster, ending, kept):
    variables = assignments(GITHUB | {"GITHUB_RUN_ID": "1"})
    step = "aicrun step -- sh -c 'touch $AICRUN_ARTIFACTS/a'"
    start = "export AICRUN_IN=$(aicrun alloc --drop-artifacts)"
    cluster.sh(f"export {variables}; {start}; {step}; {ending}")
    cluster.assert_nothing_left()
    assert [path.name for path in cluster.path(f"{cluster.state}/artifacts").iterdir()] == kept
