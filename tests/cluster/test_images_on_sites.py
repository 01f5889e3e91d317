"""--in-image where a site has changed what the engine sees or may touch."""

import pytest

from tests.waiting import until

pytestmark = pytest.mark.thorough
EXEC = "aicrun exec --scheduler local --gpus 0 --in-image rig/busybox"
WORK = "sh -c 'cat given; id -un; echo w >made; echo w >~/w; rm ~/w; echo w >$AICRUN_SCRATCH/w'"


def with_own_mounts(cluster, mounts, line):
    """Run a line as in a job of job_container/tmpfs, which has a mount namespace of its own."""
    user = f"setpriv --reuid ci --regid ci --init-groups env HOME=/home/ci AICRUN_STATE_DIR={cluster.state}"
    cluster.write("inner", line)
    return cluster.run(f"unshare --mount sh -ec '{mounts}; exec {user} sh -e {cluster.cwd}/inner'", "root")


def test_a_jobs_own_var_tmp_is_bound_from_where_it_really_is(cluster):
    cluster.sh("mkdir -m 700 jobs; mkdir -m 1777 jobs/own", "root")
    line = f"""
        cd /var/tmp; echo private >given
        export AICRUN_SCRATCH_DIR=/var/tmp
        {EXEC} --mount /run/docker.sock -- {WORK}
        {EXEC} --as-root -- sh -c 'mkdir $AICRUN_SCRATCH/d; touch $AICRUN_SCRATCH/d/roots'
        """
    done = with_own_mounts(cluster, "mount --bind jobs/own /var/tmp", line)
    assert (done.stdout, done.stderr) == ("private\nci\n", "")
    assert cluster.read("jobs/own/made") == "w\n" and not list(cluster.path("jobs/own").glob("*/run-*"))


def test_a_jobs_own_tmpfs_is_avoided_or_else_refused(cluster):
    cluster.write("given", "shared\n")
    mounts = "mount -t tmpfs none /var/tmp; mount -t tmpfs none /tmp"
    done = with_own_mounts(cluster, mounts, f"{EXEC} -- {WORK}; cd /tmp; {EXEC} -- true")
    assert done.stdout == "shared\nci\n", done.stderr
    assert done.returncode == 125 and "cannot bind /tmp: it lies in a tmpfs that only this job has" in done.stderr


def test_under_selinux_the_container_gets_no_label_and_no_file_gets_one(cluster):
    """The kernel has no SELinux, so this sees only what the engine is asked for."""
    assert "label=disable" not in cluster.sh(f"{EXEC} --dry-run -- true")
    cluster.change("/sys/fs/selinux/enforce", 1)
    cluster.afterwards("rm -r /sys/fs/selinux")
    line = cluster.sh(f"{EXEC} --dry-run -- true; {EXEC} -- true")
    assert "--security-opt=label=disable" in line and "relabel" not in line and ":z" not in line.lower()
    own = "--engine-option '--security-opt label=type:mine_t'"
    assert "label=disable" not in cluster.sh(f"{EXEC} {own} --dry-run -- true")


def test_under_a_daemon_that_remaps_users_the_files_are_still_the_users(cluster):
    here = cluster.cwd
    cluster.write("daemon.json", '{"userns-remap": "other", "features": {"time-namespaces": false}}')
    cluster.write("given", "remapped\n", 0o600)
    daemon = cluster.spawn(
        f"exec dockerd --config-file daemon.json --containerd /run/containerd/containerd.sock --data-root {here}/d"
        f" --containerd-namespace remapped --exec-root {here}/e --pidfile {here}/d.pid -H unix://{here}/d.sock"
        " --iptables=false --ip6tables=false --ip-forward=false --bridge=none",
        "root",
    )
    cluster.afterwards(f"kill {daemon.pid}; while kill -0 {daemon.pid}; do sleep 0.05; done")
    remapped = f"export DOCKER_HOST=unix://{here}/d.sock"
    until(lambda: cluster.run(f"{remapped}; docker ps").returncode == 0, explain=lambda: daemon.stderr)
    cluster.sh(f"{remapped}; docker import -c 'ENV PATH=/bin' {cluster.dir}/image.tar rig/busybox")
    assert "denied" in cluster.run(f"{remapped}; docker run --rm -u 4242 -v $PWD:/w rig/busybox cat /w/given").stderr
    assert cluster.sh(f"{remapped}; {EXEC} -- {WORK}; {EXEC} --as-root -- cat given") == "remapped\nci\nremapped\n"
    assert cluster.path("made").stat().st_uid == 4242


def test_under_root_squash_an_exec_in_a_job_shares_the_artifacts_with_its_script(cluster):
    cluster.keep_state_on_nfs()
    cluster.write("copy", '#!/bin/sh\ncd "$AICRUN_ARTIFACTS" && cat first >>second')
    inside = "aicrun exec --in-image rig/busybox -- ./copy"
    cluster.write(
        "job", f"#!/bin/sh -e\necho w >$AICRUN_ARTIFACTS/first; {inside}; {inside}; cat $AICRUN_ARTIFACTS/second"
    )
    assert cluster.sh("aicrun submit -- ./job") == "w\nw\n"
