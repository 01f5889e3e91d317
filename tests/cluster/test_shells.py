"""A workflow's steps in an image, and those of a `container:` job. tests/local/test_shells.py has the other cases."""

import pytest

from tests.rig.runner import GITHUB, Runner, assignments
from tests.waiting import until

AS_RUNNER = "setpriv --reuid other --regid other --init-groups env HOME=/home/other"


def job_variables(cluster):
    cluster.sh("mkdir -m 777 workspace temp cache; touch outputs summary; chmod 666 outputs summary")
    folders = {"GITHUB_WORKSPACE": "workspace", "RUNNER_TEMP": "temp", "RUNNER_TOOL_CACHE": "cache"}
    folders |= {"GITHUB_ENV": "temp/env", "GITHUB_PATH": "temp/path", "GITHUB_OUTPUT": "outputs"}
    return GITHUB | {name: f"{cluster.cwd}/{path}" for name, path in folders.items()}


@pytest.mark.thorough
def test_in_an_image_a_step_keeps_its_flags_may_be_long_and_gets_no_tool_of_the_runners(cluster):
    variables = assignments(job_variables(cluster))
    cluster.write("cache/bin/uv", "#!/bin/sh\necho of the runner")
    cluster.write("temp/long", f'# {"ü" * 200_000}\nyes | head -1; echo "$LD_LIBRARY_PATH."; env | wc -c; (exit 3); :')
    cluster.write("temp/tool", "echo $(uv)")
    shell, cache = f"env $(cat ../temp/env) {variables} {cluster.cwd}/temp/aicrun-shells", f"{cluster.cwd}/cache"
    done = Runner(cluster).run(f"""
        cd workspace; {variables} aicrun alloc --host head --in-image rig/busybox --grace 1 >&2
        LD_LIBRARY_PATH={cache}/lib {shell}/bash -e {cluster.cwd}/temp/long; echo code $?
        PATH={cache}/bin:$PATH {shell}/sh -e {cluster.cwd}/temp/tool; echo code $?
    """)
    first, libraries, size, *codes = done.stdout.split()
    assert (first, libraries, codes) == ("y", ".", ["code", "3", "code", "125"]) and int(size) < 20_000, done.stderr
    assert "has called" in done.stderr
    cluster.assert_nothing_left()


@pytest.mark.thorough
@pytest.mark.parametrize("end", ["post step", "removal"])
def test_a_container_jobs_variables_travel_and_its_cancel_ends_the_work(cluster, end):
    """Namespaces stand in for the container. As under `docker exec`, a step has no parent there, and gets no signal."""
    variables = job_variables(cluster)
    del variables["RUNNER_TRACKING_ID"]
    own = f"OF_CONTAINER=1 LD_LIBRARY_PATH=/of/the/image AICRUN_STATE_DIR={cluster.state}"
    cluster.spawn(f"exec unshare -pf --mount-proc {AS_RUNNER} {own} sleep 601", "root")
    [first] = until(lambda: cluster.processes("^sleep 601", "other"))
    enter = f"cd workspace; exec nsenter -t {first} -p -m --wd=. {AS_RUNNER} {own} {assignments(variables)}"
    cluster.sh(f"{enter} aicrun alloc --host head --grace 1 --lease {6 if end == 'removal' else 600}", "root")
    cluster.write("temp/step", 'echo "$OF_CONTAINER $OF_STEP $LD_LIBRARY_PATH $SLURM_JOB_ID."; sleep 302')
    later = f"{enter} $(cat ../temp/env) PATH=$(head -1 ../temp/path):$PATH"
    step = cluster.spawn(f"{later} OF_STEP=2 sh -e {cluster.cwd}/temp/step", "root")
    step.await_output(r"1 2  \d+\.")
    step.signal("KILL")
    if end == "post step":
        cluster.sh(f"{later} aicrun cleanup --ci-job", "root")
    cluster.kill("KILL", first)
    cluster.assert_nothing_left()
    assert not cluster.processes("sleep 302")
