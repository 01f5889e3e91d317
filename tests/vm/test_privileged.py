"""`--privileged` beside the real thing, and the job's share, on cgroup v2 with Docker's systemd driver."""

import re
import shlex
from pathlib import Path

import pytest

from tests.rig.cluster import seen

HOSTS_PROGRAMS = "-v /usr:/usr:ro -v /lib:/lib:ro -v /lib64:/lib64:ro -v /etc/alternatives:/etc/alternatives:ro"
HOSTS_PROGRAMS += " -e PATH=/usr/sbin:/usr/bin:/bin -v /usr/sbin:/sbin:ro"
# As Docker's own image starts it: the processes move down, so that the controllers can be handed on.
NESTED = """
    mkdir /sys/fs/cgroup/init; echo $$ >/sys/fs/cgroup/init/cgroup.procs
    sed 's/[a-z]*/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
    mount -t securityfs none /sys/kernel/security; mount --make-rshared /
    dockerd >/tmp/log 2>&1 &
    until docker info >/dev/null 2>&1; do kill -0 $! || { cat /tmp/log; exit 1; }; sleep 2; done
    tar -C /image -c . | docker import -c 'ENV PATH=/bin' - inner
    docker run --rm -m 64m inner sh -c 'cat /sys/fs/cgroup/memory.max; ls /sys/class/net' | xargs echo inner
    docker run --rm --privileged inner sh -c 'hsa-agents; mknod /gpu c 226 135; cat /gpu' || true
"""


def write(site, name, text):
    site.sh(f"printf %s {shlex.quote(text)} >{name}")


def in_job(site, script, before="", options="--gpus 2"):
    write(site, "script", script)
    return re.sub("aicrun: waiting for .*\n", "", site.sh(f"{before} srun {options} aicrun exec -- sh -e script 2>&1"))


@pytest.mark.parametrize("client", ["docker", "/usr/bin/docker"])
def test_by_default_it_equals_the_real_thing_point_by_point(site, client):
    write(site, "points", Path(__file__).with_name("privileges.sh").read_text())
    run = f"run --rm -i --privileged {HOSTS_PROGRAMS} rig/rocm sh <points"
    real = site.sh(f"docker {run}", "ci@node1")
    assert "make a cgroup: yes" in real and "read a disk: yes" in real
    assert in_job(site, f"{client} {run}").splitlines() == real.splitlines()
    site.assert_nothing_left()


def test_it_cannot_open_a_foreign_gpu_without_its_masks(site):
    ours = seen(site.sh("srun --gpus 2 hsa-agents"))
    opening = "for m in $(seq 128 135); do mknod /$m c 226 $m; cat /$m; done"
    inside = f"unset ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES; hsa-agents; {opening}; true"
    lines = [f"docker run --name box --privileged {more} rig/rocm sh -c '{inside}'" for more in ("", "-v /dev:/dev")]
    output = in_job(site, "\n".join(f"{line}; docker cp box:/bin/sh - >/dev/null; docker rm box" for line in lines))
    assert seen(output) == ours * 2 and output.count("Operation not permitted") == 12 and "advisory" not in output


def test_docker_in_docker_works_and_stays_fenced(site):
    ours = seen(site.sh("srun --gpus 2 hsa-agents"))
    write(site, "nested", NESTED)
    mounts = f"{HOSTS_PROGRAMS} -v /opt/rocm-image:/image:ro -v /var/lib/docker -v /etc/apparmor.d:/etc/apparmor.d:ro"
    output = in_job(site, f'docker run --rm --privileged {mounts} rig/rocm sh -ec "$(cat nested)"')
    assert f"inner {64 << 20} eth0 lo" in output and seen(output) == ours, output
    assert "can't open '/gpu': Operation not permitted" in output
    site.assert_nothing_left()


def test_it_restarts_and_a_failed_start_leaves_no_cgroup(site):
    script = """
        docker run -d --name box --privileged -p 8000:80 rig/busybox sleep 3000; docker restart -t 0 box
        docker exec box mkdir /sys/fs/cgroup/probe
        if docker run --privileged -p 8000:80 rig/busybox true; then exit 9; fi
    """
    assert "advisory" not in in_job(site, script)
    site.assert_nothing_left()
    assert "docker-" not in site.sh("ls /sys/fs/cgroup/system.slice", "root@node1")


def test_a_container_that_places_its_own_cgroup_gets_the_mask(site):
    output = in_job(site, "docker run --rm --privileged --cgroupns host rig/rocm hsa-agents")
    assert len(seen(output)) == 2 and "advisory" in output


def test_a_container_gets_the_cores_and_memory_that_slurm_holds_the_job_to(site):
    show = "echo got $(grep Cpus_allowed_list /proc/self/status)"
    script = f"""
        {show} {400 << 20}
        docker run --rm rig/busybox sh -c '{show} $(cat /sys/fs/cgroup/memory.max)'
        docker run --rm --name hog rig/busybox dd if=/dev/zero of=/dev/null bs=600M count=1
    """
    write(site, "script", script)
    done = site.run("AICRUN_LIMITS=job aicrun submit -c1 --mem 400M -- sh script")
    jobs, containers = re.findall("got .*", done.stdout)
    assert jobs == containers and re.search(r"list: \d ", jobs)
    assert done.returncode == 137 and "container hog ran out of memory" in done.stderr


def test_two_jobs_containers_find_only_their_own_by_name(site):
    serve = "sh -c 'mkdir /w; echo $JOB >/w/index.html; exec httpd -f -h /w'"
    script = f"""
        export JOB=$SLURM_JOB_ID
        docker network create aic; docker run -d --name cache --network aic -e JOB rig/busybox {serve}
        echo up; until ls | grep -qx go; do sleep 1; done
        docker run --rm --network aic rig/busybox sh -c 'for n in 1 2 3 4 5 6 7 8; do wget -qO- cache; done' >replies-$JOB
        [ "$(uniq replies-$JOB)" = $JOB ]
    """
    write(site, "script", script)
    runs = [site.spawn("srun aicrun exec --grace 0 -- sh -e script") for _ in range(2)]
    for run in runs:
        run.await_output("up\n")
    site.sh("touch go")
    assert [run.wait() for run in runs] == [0, 0], [run.output for run in runs]
    site.assert_nothing_left()
