"""Kubernetes runner pods and plain hosts."""

import pytest

from tests.rig.cluster import GPU_FLAGS, seen
from tests.waiting import until

LOCAL = "AICRUN_SCHEDULER=local"
BOTH = f"aicrun exec -- hsa-agents; aicrun exec -- docker run --rm {GPU_FLAGS} rig/rocm hsa-agents"


def in_pod(cluster, script, nodes=None, **files):
    """A pod sees its own /etc/podinfo and, unless it is privileged, only its own render nodes."""
    name = f"pod{len(list(cluster.path('.').glob('pod*')))}"
    cluster.write(f"{name}/script", f"#!/bin/sh\n{script}")
    # Slurm's own sbatch would search DNS for a configuration.
    cluster.write("bin/sbatch", "#!/bin/sh\necho 'Could not establish a configuration source' >&2; exit 1")
    for file, content in files.items():
        cluster.write(f"{name}/gha-{file.replace('_', '-')}", content)
    kept = " ".join(f"! -name {node}" for node in nodes or ())
    hide = (
        f"cp -a /dev/dri {name}/dri; find {name}/dri -type c {kept} -delete; mount --bind {name}/dri /dev/dri"
        if nodes
        else "true"
    )
    user = f"setpriv --reuid ci --regid ci --init-groups env HOME=/home/ci AICRUN_STATE_DIR={cluster.state}"
    setup = f"mount -t tmpfs none /etc/slurm; mkdir -p /etc/podinfo; mount --bind {name} /etc/podinfo; {hide}"
    return cluster.run(
        f"unshare -m sh -c '{setup}; {user} PATH=$PWD/bin:$PATH KUBERNETES_SERVICE_HOST=127.0.0.1 {name}/script'",
        "root",
    )


def test_two_pods_each_count_their_own_gpus_from_0(cluster):
    split = f"aicrun exec -- docker run --rm {GPU_FLAGS} -e ROCR_VISIBLE_DEVICES=1 rig/rocm hsa-agents"
    for minors in ((130, 131), (133, 135)):
        flags = (
            "--group-add 992 --device=/dev/dri/renderD{}\r\n--device /dev/dri/renderD{} --cpuset-cpus 0-7\r\n".format(
                *minors
            )
        )
        ours = [f"renderD{minor}" for minor in minors]
        assert seen(in_pod(cluster, f"{BOTH}; {split}", render_devices=flags).stdout) == ours * 2 + ours[1:]


def test_a_pod_falls_back_on_its_env_file_then_on_its_own_nodes(cluster):
    assert (
        seen(in_pod(cluster, BOTH, gpu_isolation_settings="ROCR_VISIBLE_DEVICES=5,6\n").stdout)
        == ["renderD133", "renderD134"] * 2
    )
    assert seen(in_pod(cluster, BOTH, nodes=["renderD129", "renderD132"]).stdout) == ["renderD129", "renderD132"] * 2


def test_a_file_that_names_no_gpu_means_none(cluster):
    done = in_pod(cluster, BOTH, render_devices="--group-add 992\n")
    assert (done.returncode, seen(done.stdout)) == (125, []) and "this pod has no GPUs" in done.stderr


def test_a_privileged_pod_with_no_file_is_refused(cluster):
    done = in_pod(cluster, "aicrun exec -- hsa-agents")
    assert done.returncode == 125 and "privileged" in done.stderr


def test_users_of_a_plain_host_wait_their_turn_and_a_lock_dies_with_its_holder(cluster):
    theirs = cluster.spawn(
        f"{LOCAL} exec aicrun exec --gpus 6 -- sh -c 'hsa-agents; echo started; exec sleep 300'", "other"
    )
    theirs.await_output("started")
    assert len({*seen(theirs.stdout), *seen(cluster.sh(f"{LOCAL} aicrun exec --gpus 2 -- hsa-agents"))}) == 8
    ours = cluster.spawn(f"{LOCAL} exec aicrun exec -- hsa-agents")
    ours.await_output(rf"waiting for 8 GPUs, now held by other \(pid {theirs.pid}\)")
    theirs.signal("KILL")
    assert ours.wait() == 0 and len(seen(ours.stdout)) == 8


def test_a_detached_container_keeps_its_gpus_until_its_session_ends(cluster):
    script = "aicrun exec --grace 0 -- docker run -d --name server rig/rocm sleep 300; aicrun exec -- docker exec server echo started; sleep 300"
    login = cluster.spawn(f"export {LOCAL}; {script}")
    login.await_output("started")
    waiter = cluster.spawn(f"{LOCAL} exec aicrun exec --gpus 1 -- docker ps -q --filter name=server")
    waiter.await_output("waiting for 1 GPU")
    login.signal("KILL")
    assert waiter.wait() == 0
    until(lambda: not cluster.containers())


def test_what_a_plain_host_cannot_give_is_refused_at_once(cluster):
    for line, complaint in [
        ("exec --gpus 9 -- true", "can never be met"),
        ("submit -p gpu -- true", "needs Slurm or SPUR"),
    ]:
        done = cluster.run(f"{LOCAL} aicrun {line}")
        assert done.returncode == 125 and complaint in done.stderr


@pytest.mark.thorough
def test_a_later_exec_of_the_same_session_shares_the_detached_containers_gpus(cluster):
    script = (
        "aicrun exec --gpus 2 --grace 0 -- docker run -d rig/busybox sleep 300; aicrun exec -- sh -c hsa-agents; true"
    )
    login = cluster.spawn(f"export {LOCAL}; {script}")
    assert login.wait() == 0 and seen(login.stdout) == ["renderD128", "renderD129"]
    cluster.assert_nothing_left()
