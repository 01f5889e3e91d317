"""A real rootless dockerd, on a node whose GPUs are open to all users."""

import pytest

from tests.cluster.test_health import Card
from tests.rig.cluster import GPU_FLAGS, STUBBORN, TOOLS, seen
from tests.variants import thorough
from tests.waiting import until

DAEMON = (
    "/usr/share/docker.io/contrib/dockerd-rootless.sh"
    " --iptables=false --ip6tables=false --ip-forward=false --ip-masq=false --bridge=none"
)
WHOLE_DEV = "aicrun exec -- docker run --rm -v /dev:/dev rig/rocm hsa-agents"
partitioned = pytest.mark.cluster(topology="partitioned")


class Rootless:
    def __init__(self, cluster):
        self.cluster, self.home = cluster, f"{cluster.cwd}/engine"
        self.use = f"export DOCKER_HOST=unix://{self.home}/docker.sock"
        cluster.sh(
            "chmod 666 /dev/kfd /dev/dri/*[0-9]; mkdir /dev/net; mknod -m 666 /dev/net/tun c 10 200",
            "root",
        )
        cluster.afterwards("chmod 660 /dev/kfd /dev/dri/*[0-9]; rm -r /dev/net")
        cluster.sh(f"mkdir -m 700 {self.home}; install -Dt {self.home}/config/docker /etc/docker/daemon.json")

    def command(self, network="slirp4netns"):
        """A user's own daemon, as Docker's script starts it."""
        options = f"DOCKERD_ROOTLESS_ROOTLESSKIT_NET={network} DOCKERD_ROOTLESS_ROOTLESSKIT_PORT_DRIVER=none"
        folders = f"XDG_RUNTIME_DIR={self.home} XDG_DATA_HOME={self.home}/data XDG_CONFIG_HOME={self.home}/config"
        return f"env {folders} {options} {DAEMON} >daemon.log 2>&1"

    def start(self, network="slirp4netns"):
        self.cluster.spawn(f"exec {self.command(network)}")
        return self.ready()

    def ready(self):
        cluster = self.cluster
        until(lambda: cluster.run(f"{self.use}; docker ps").returncode == 0, explain=lambda: cluster.read("daemon.log"))
        self.sh(f"docker import -c 'ENV PATH=/bin' {cluster.dir}/rocm.tar rig/rocm")
        return self

    def sh(self, script):
        return self.cluster.sh(f"{self.use}; {script}")

    def in_job(self, script):
        return self.cluster.in_job(f"{self.use}\n{script}")


@pytest.fixture
def rootless(cluster):
    cluster.neighbour()
    return Rootless(cluster)


@pytest.mark.parametrize("traits", [None, thorough(None, marks=partitioned)], ids=["uuids", "ordinals"])
def test_a_bind_of_dev_is_confined_by_mask_with_a_warning(cluster, rootless, traits):
    ours = cluster.gpus(3, 2)
    output = rootless.start().in_job(WHOLE_DEV)
    assert seen(output) == ours and output.count("advisory") == 1

    output = rootless.in_job(
        "aicrun exec --grace 0 -- docker run -d --name c1 -v /dev:/dev rig/rocm sleep 300\n"
        "aicrun exec -- docker exec -e ROCR_VISIBLE_DEVICES=1 c1 hsa-agents"
    )
    assert seen(output) == ours[1:]


@pytest.mark.thorough
@pytest.mark.skipif(not (TOOLS / "bin/docker-compose").exists(), reason="compose is not installed")
def test_compose_on_a_daemon_that_a_context_names(cluster, rootless):
    rootless.start()
    cluster.write(
        "compose.yaml",
        "services: {app: {image: rig/rocm, command: hsa-agents, network_mode: none, volumes: ['/dev:/dev']}}",
    )
    config = "export DOCKER_CONFIG=$PWD/config"
    cluster.sh(
        f"{config}; mkdir config; cp -r ~/.docker/cli-plugins config/\n"
        f"docker context create mine --docker host=unix://{rootless.home}/docker.sock; docker context use mine"
    )
    output = cluster.in_job(f"{config}; aicrun exec -- docker compose run --rm -T app")
    assert seen(output) == cluster.gpus(3, 2) and "advisory" in output


@pytest.mark.thorough
def test_devices_get_only_hips_mask_and_the_hosts_groups_are_not_passed(cluster, rootless):
    """A directory service hands out group ids beyond those that the daemon can map."""
    cluster.sh("chgrp 70000 /dev/kfd /dev/dri/renderD*", "root")
    cluster.afterwards("chgrp render /dev/kfd /dev/dri/renderD*")
    output = rootless.start().in_job(
        f"aicrun exec --grace 0 -- docker run -d --name c1 {GPU_FLAGS} --group-add video --group-add 7 rig/rocm sleep 99\n"
        "aicrun exec -- docker exec -e CUDA_VISIBLE_DEVICES=1 c1 sh -c 'echo entered $HIP_VISIBLE_DEVICES'\n"
        "aicrun exec -- docker exec c1 sh -c 'hsa-agents; echo masks $ROCR_VISIBLE_DEVICES/$HIP_VISIBLE_DEVICES; id -G'"
    )
    assert "entered 1\n" in output and "masks /0,1\n" in output
    assert seen(output) == cluster.gpus(3, 2) and output.endswith("\n0 7\n") and "warning" not in output


@pytest.mark.thorough
@partitioned
def test_a_daemon_inside_a_job_counts_that_jobs_gpus(cluster, rootless):
    """These partitions share a UUID, so only a number can select one."""
    job = cluster.sbatch(
        f"""
        {rootless.command()} &
        until [ -e go ]; do sleep 0.05; done
        {rootless.use}; {WHOLE_DEV}; echo finished; wait
        """,
        "--gres=gpu:2 -w node1",
    )
    rootless.ready()
    cluster.write("go", "")
    assert seen(job.await_output("finished").output) == cluster.gpus(3, 2)

    output = rootless.in_job(f"{WHOLE_DEV} || echo exit $?")
    assert seen(output) == [] and "exit 125" in output and "another job or step" in output


@pytest.mark.thorough
@pytest.mark.parametrize("network", ["slirp4netns", "host"])
def test_the_guard_removes_the_containers_of_a_killed_job(cluster, rootless, network):
    rootless.start(network)
    job = cluster.sbatch(f"{rootless.use}; aicrun exec -- docker run rig/rocm {STUBBORN}; true", "--gres=gpu:1")
    assert "warning" not in job.await_output("started").output
    cluster.sh(f"scancel --full --signal=KILL {job.id}")
    job.wait()
    until(lambda: rootless.sh("docker ps -aq") == "")


@pytest.mark.thorough
def test_the_jobs_own_container_is_no_busy_neighbour(cluster, rootless):
    """On cgroup v1 it has no cgroup of its own that would name it."""
    job = cluster.sbatch(
        f"""
        {rootless.start().use}
        aicrun exec --grace 0 -- docker run -d --name s1 --user 1000 rig/rocm sleep 300; echo started
        until [ -e go ]; do sleep 0.05; done; aicrun exec --check fail --gpu-wait 0 -- true
        """,
        "--gres=gpu:1 -w node1",
    ).await_output("started")
    Card(cluster, 3).held_by(rootless.sh("docker inspect -f {{.State.Pid}} s1").strip(), 50)
    cluster.write("go", "")
    assert job.wait() == "COMPLETED", job.output


def test_what_a_containers_users_wrote_goes_with_the_worktree_and_the_artifacts(cluster, rootless):
    write = "mkdir -p /w/out/sub; touch /w/out/sub/f; chown -R 1000:1000 /w/out"
    script = f"""#!/bin/sh -e
        for folder in $PWD $AICRUN_ARTIFACTS; do docker run --rm -v $folder:/w rig/rocm sh -c '{write}'; done
    """
    repo, _ = cluster.repository({"test.sh": script})
    output = rootless.start().in_job(f"aicrun exec --repo {repo} --ref main -- ./test.sh")
    assert "warning" not in output and "worktrees" not in cluster.leftovers()

    assert list(cluster.path("state").rglob("sub"))
    rootless.sh("aicrun cleanup --orphans --older-than 0")
    assert not list(cluster.path("state").rglob("sub"))


@pytest.mark.thorough
def test_a_silent_daemon_behind_a_users_socket_is_not_told_to_give_a_tree_to_root(cluster):
    cluster.afterwards("chown root /run/docker.sock")
    cluster.sh("chown ci /run/docker.sock", "root")
    silent = cluster.wrap("docker", f"[[ -e {cluster.cwd}/answers || $1 != info ]] || exit 1")
    script = "#!/bin/sh\necho $PWD >$1; docker run --rm -v $PWD:/w rig/rocm sh -c 'mkdir /w/out; touch /w/out/f'"
    repo, _ = cluster.repository({"test.sh": script})
    settings = "AICRUN_GUARD=false AICRUN_KEEP_WORKTREES=0"
    cluster.in_job(f"{silent} {settings} aicrun exec --repo {repo} --ref main -- ./test.sh {cluster.cwd}/tree")
    assert cluster.path(cluster.read("tree").strip()).stat().st_uid != 0
    cluster.in_job("touch answers; aicrun cleanup --orphans")
    cluster.assert_nothing_left()
