"""A container's share of the node, and its privileges. tests/vm compares those with the real --privileged."""

import pytest

from tests.rig.cluster import TOOLS, seen
from tests.variants import thorough

SHOW = "sh -c 'cd /sys/fs/cgroup; echo got $(cat cpuset/cpuset.cpus cpuset/cpuset.mems memory/memory.limit_in_bytes)'"
MIB = 1 << 20
JOB = "--mem=100M -w node1"
ON_ONE_CPU = "AICRUN_LIMITS=job taskset -c 0 aicrun exec --grace 0 --"


def got(output):
    return [line.split()[1:] for line in output.splitlines() if line.startswith("got ")]


@pytest.mark.parametrize(
    "client", ["docker", thorough("/usr/bin/docker"), thorough("AICRUN_GATE=0 aicrun exec -- docker")]
)
def test_a_container_gets_the_jobs_share_and_never_more_than_it_asked_for(cluster, client):
    asks = {"": 100, "-m 50m": 50, "-m 1g --memory-reservation 500m --cpuset-cpus 0-1": 100, "--cpuset-cpus 77": 100}
    cluster.write("script", "\n".join(f"{client} run --rm {ask} rig/busybox {SHOW}" for ask in asks))
    output = cluster.in_job(f"{ON_ONE_CPU} sh -e script", JOB)
    assert got(output) == [["0", "0", str(size * MIB)] for size in asks.values()]


@pytest.mark.thorough
@pytest.mark.skipif(not (TOOLS / "bin/docker-compose").exists(), reason="compose is not installed")
def test_so_does_a_service(cluster):
    service = f'image: rig/busybox, network_mode: none, command: "{SHOW.replace("$", "$$")}"'
    limits = "deploy: {resources: {limits: {memory: 1g}}}"
    cluster.write("compose.yaml", f"services: {{a: {{{service}, {limits}}}, b: {{{service}, mem_limit: 20m}}}}")
    lines = (f"{ON_ONE_CPU} docker compose run --rm -T {name}" for name in "ab")
    assert got(cluster.in_job("\n".join(lines), JOB)) == [["0", "0", str(size * MIB)] for size in (100, 20)]


def test_an_update_cannot_go_beyond_it_and_by_default_there_is_no_limit(cluster):
    update = "docker update -m 1g --memory-swap 2g --cpuset-cpus 0-1 box"
    cluster.write("script", f"docker run -d --name box -m 20m rig/busybox sleep 300; {update}; docker exec box {SHOW}")
    output = cluster.in_job(f"{ON_ONE_CPU} sh -e script; aicrun exec -- docker run --rm rig/busybox {SHOW}", JOB)
    limited, free = got(output)
    assert limited == ["0", "0", str(100 * MIB)] and int(free[2]) > 1 << 60


@pytest.mark.thorough
def test_the_memory_is_the_same_however_the_job_was_made(cluster):
    """srun's own job has no variable that names it."""
    jobs = {
        "srun --mem=200M": 200,
        "srun --mem-per-cpu=1G -c2": 2048,
        "srun --mem-per-gpu=60M --gpus 2": 120,
        "salloc --mem=90M srun": 90,
    }
    lines = (f"AICRUN_LIMITS=job {job} aicrun exec -- docker run --rm rig/busybox {SHOW}" for job in jobs)
    assert [int(memory) // MIB for *_, memory in got(cluster.sh("\n".join(lines)))] == list(jobs.values())


def test_a_kill_for_want_of_memory_is_named(cluster):
    hog = "docker run --rm --name hog rig/busybox dd if=/dev/zero of=/dev/null bs=600M count=1"
    done = cluster.run(f"AICRUN_LIMITS=job aicrun submit {JOB} -- sh -c '{hog}'")
    assert done.returncode == 137 and "container hog ran out of memory" in done.stderr, done.stderr
    killed = cluster.run("aicrun submit -- docker run --rm rig/busybox sh -c 'exit 137'")
    assert killed.returncode == 137 and "memory" not in killed.stderr


@pytest.mark.thorough
def test_doctor_recommends_limits_where_the_site_has_them(cluster):
    def result(before=""):
        checks = cluster.json(f"{before} aicrun doctor --json")["checks"]
        return [check["result"] for check in checks if check["name"] == "limits"]

    assert result() == []
    cluster.change("/etc/slurm/cgroup.conf", cluster.sh("cat /etc/slurm/cgroup.conf") + "ConstrainRAMSpace=yes")
    assert (result(), result("AICRUN_LIMITS=job")) == (["warning"], ["ok"])


def test_a_confined_container_has_the_privileges_and_cannot_make_itself_a_foreign_gpu(cluster):
    """With rootful podman: here Docker cannot give every capability."""
    cluster.sh(f"sudo podman image exists rig/rocm || sudo podman import -q {cluster.dir}/rocm.tar rig/rocm")
    cluster.neighbour()
    inside = """
        env | grep VISIBLE; hsa-agents; mount -t tmpfs none /tmp && ls /dev/fuse
        mknod /tmp/gpu c 226 130; cat /tmp/gpu
    """
    cluster.write("inside", inside)
    run = "AICRUN_PRIVILEGED=confine aicrun exec -- sudo podman run --rm -i --privileged rig/rocm sh <inside || true"
    output = cluster.in_job(run)
    assert seen(output) == cluster.gpus(3, 2) and "/dev/fuse\n" in output and "Operation not permitted" in output
    assert [word for word in output.split() if "VISIBLE" in word] == ["AMD_VISIBLE_DEVICES=none"]
    assert "advisory" not in output


@pytest.mark.parametrize("client", ["docker", "/usr/bin/docker"])
def test_where_it_cannot_be_equal_the_default_is_the_mask(cluster, client):
    """This cluster has cgroup v1."""
    cluster.neighbour()
    show = "docker inspect -f 'got {{.HostConfig.Privileged}} {{.HostConfig.CapAdd}} {{.HostConfig.MaskedPaths}}'"
    cluster.write("script", f"{show} $({client} create --privileged rig/busybox true)")
    output = cluster.in_job("aicrun exec -- sh script; AICRUN_PRIVILEGED=confine aicrun exec -- sh script")
    assert got(output) == [["true", "[]", "[]"], ["false", "[ALL]", "[]"]] and output.count("advisory") == 1
