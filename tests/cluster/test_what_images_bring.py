"""An image's own masks and entry point, on the real engines."""

import re

import pytest

from tests.cluster.test_images import REGISTRY, registry  # noqa: F401
from tests.rig.cluster import GATE, GPU_FLAGS, TOOLS, seen
from tests.waiting import until


def make_image(cluster, name, *changes):
    given = " ".join(f"-c '{change}'" for change in changes)
    cluster.sh(f"docker import -c 'ENV PATH=/bin' {given} {cluster.dir}/rocm.tar {name}")


def only(cluster, runtime):
    """Return the shell line that takes the other runtimes off PATH."""
    if runtime == "apptainer" and not (TOOLS / "bin/apptainer").exists():
        pytest.skip("apptainer is not installed")
    others = " ".join({"docker", "podman", "apptainer"} - {runtime})
    cluster.sh(f"mkdir tools; ln -sf /usr/*bin/* /run/rig/bin/* tools; cd tools; rm -f {others}")
    return f"export PATH={cluster.cwd}/tools"


def test_an_images_masks_count_within_the_job(cluster):
    make_image(cluster, "second", "ENV ROCR_VISIBLE_DEVICES=1")
    make_image(cluster, "foreign", "ENV ROCR_VISIBLE_DEVICES=4,5,6,7")
    output = cluster.in_job(
        f"""
        aicrun exec --in-image second -- sh -c 'hsa-agents; echo count $AICRUN_GPU_COUNT'
        aicrun exec -- sh -c 'docker run --rm {GPU_FLAGS} foreign hsa-agents || echo code $?'
        """
    )
    assert seen(output) == cluster.gpus(0, 2)[1:] and "sees 1 of its 2 GPUs" in output and "count 1" in output, output
    assert "The image foreign sets ROCR_VISIBLE_DEVICES=4,5,6,7" in output and "code 125" in output


SDK = "import docker; print(docker.from_env().containers.run('IMAGE', 'hsa-agents', devices=['/dev/dri']).decode())"
PULLING_CLIENTS = {
    "docker run": f"aicrun exec -- docker run {GPU_FLAGS} IMAGE hsa-agents",
    "no gate": f"AICRUN_GATE=0 aicrun exec -- sh -c 'docker run {GPU_FLAGS} IMAGE hsa-agents'",
    "by path": f"aicrun exec -- sh -c '/usr/bin/docker run {GPU_FLAGS} IMAGE hsa-agents'",
    "compose": "aicrun exec -- docker compose run -T app",
    "the SDK": f'aicrun exec -- /run/rig/venv/bin/python -c "{SDK}"',
    "podman": "aicrun exec -- podman run --rm --tls-verify=false IMAGE hsa-agents",
    "apptainer": "aicrun exec -- apptainer exec --contain --no-https docker://IMAGE hsa-agents",
}


@pytest.mark.thorough
@pytest.mark.cluster(constrain="no")
@pytest.mark.usefixtures("registry")
def test_the_masks_of_an_image_that_the_run_itself_pulls_are_translated(cluster):
    if not (TOOLS / "bin/apptainer").exists():
        pytest.skip("apptainer is not installed")
    cluster.neighbour()
    name = f"{REGISTRY}/masked"
    make_image(cluster, name, "ENV ROCR_VISIBLE_DEVICES=3,4")
    cluster.write("compose.yaml", f"services: {{app: {{image: '{name}', command: hsa-agents, devices: [/dev/dri]}}}}")
    cluster.sh(f"docker push {name}")
    cluster.afterwards(f"su ci -c 'podman rmi -f {name}' || true")
    for client, line in PULLING_CLIENTS.items():
        output = cluster.in_job(f"docker rmi -f {name}\n{line.replace('IMAGE', name)}")
        assert seen(output) == cluster.gpus(3, 2), f"{client}: {output}"


@pytest.mark.thorough
def test_ranks_start_as_many_workers_as_the_images_mask_leaves_gpus(cluster):
    make_image(cluster, "first", "ENV HIP_VISIBLE_DEVICES=0")
    line = "aicrun submit --gpus 2 --per-node --in-image first FLAGS -- sh -c 'echo $GPUS_PER_NODE $PET_NPROC_PER_NODE'"
    for flags, expected in {"--mount .:/x": "1 1", "--engine-option=--env=HIP_VISIBLE_DEVICES=0,1": "2 2"}.items():
        assert cluster.sh(line.replace("FLAGS", flags)).strip().endswith(expected)


def build(cluster, name, lines):
    """Build an image, and save it for the runtimes that do not share Docker's store."""
    cluster.write(f"{name}/Dockerfile", f"FROM rig/busybox\n{lines}")
    cluster.sh(f"docker build -q --network none -t {name} {name}; docker save -o {name}.tar {name}")
    cluster.afterwards(f"su ci -c 'podman rmi -f {name}' || true")
    return f"{cluster.cwd}/{name}.tar"


LIKE_CONDA = """
RUN mkdir -p /opt/env /app && mkdir -m 700 /root && mkdir /root/bin && cp /bin/busybox /root/bin/own && echo x >/secret \\
    && printf '#!/bin/sh\\necho "tool in $ACTIVE: $1"\\n' >/opt/env/tool && chmod 600 /secret \\
    && printf '#!/bin/sh\\nexport ACTIVE=env PATH=/opt/env:$PATH\\nexec "$@"\\n' >/app/start && chmod +x /opt/env/* /app/*
ENV PATH=/root/bin:/bin
ENTRYPOINT ["/app/start"]
"""
OTHER_RUNTIME = [pytest.mark.thorough, pytest.mark.cluster(constrain="no")]
ON_EVERY_RUNTIME = pytest.mark.parametrize(
    "runtime", ["docker", *(pytest.param(name, marks=OTHER_RUNTIME) for name in ("podman", "apptainer"))]
)


@ON_EVERY_RUNTIME
def test_a_failure_names_the_flag_that_may_mend_it_and_that_flag_does(cluster, runtime):
    image, path = build(cluster, "conda", LIKE_CONDA), only(cluster, runtime)

    def run(rest):
        done = cluster.run(f"{path}; aicrun exec --scheduler local --gpus 0 --in-image {image} {rest} >log 2>&1")
        return done.returncode != 0, " ".join(re.findall(r"--as-root|--entrypoint|tool in.*", cluster.read("log")))

    assert run("-- sh -c 'tool; exit 1'") == (True, "--entrypoint"), cluster.read("log")
    assert run("--entrypoint -- tool 'a b'") == (False, "tool in env: a b"), cluster.read("log")
    assert run("-- sh -c 'echo 1 failed; exit 1'") == (True, ""), cluster.read("log")
    if runtime != "apptainer":  # whose files are all the user's
        assert run("-- own") == (True, "--as-root"), cluster.read("log")
        assert "/root/bin/own in root's home" in cluster.read("log")


@pytest.mark.parametrize("runtime", [pytest.param(name, marks=OTHER_RUNTIME) for name in ("docker", "apptainer")])
def test_an_entry_point_that_would_not_run_the_command_is_refused(cluster, runtime):
    shell_form, program = build(cluster, "a", "ENTRYPOINT true"), build(cluster, "b", 'ENTRYPOINT ["/bin/true"]')
    path = only(cluster, runtime)
    done = cluster.run(f"{path}; aicrun submit --in-image {shell_form} --entrypoint -- false")
    assert done.returncode == 125 and "would never run" in done.stderr, done.stderr
    done = cluster.run(f"{path}; aicrun alloc --in-image {program} --entrypoint")
    assert done.returncode == 125 and "does not run the command" in done.stderr, done.stderr
    cluster.assert_nothing_left()


@ON_EVERY_RUNTIME
def test_steps_go_through_the_entry_point_and_their_servers_live_on(cluster, runtime):
    image, path = build(cluster, "conda", LIKE_CONDA), only(cluster, runtime)
    # The second program is not in memory yet when its step ends. Its output is more than a pipe holds.
    server = "until [ -e go ]; do echo waits; sleep 0.1; done; seq 100000 && seq 100000 >&2 && /opt/env/tool >alive"
    cluster.write("first", f"({server}; sleep 300) &\ntool step; exit 3")
    key = cluster.sh(f"{path}; aicrun alloc --grace 0 --export=ALL,GIVEN=1 --in-image {image} --entrypoint").strip()
    done = cluster.run(f"aicrun step --in {key} first")
    assert done.returncode == 3 and "tool in env: step" in done.stdout, done.stdout + done.stderr
    cluster.write("go", "")
    assert cluster.sh(f"aicrun shell {key} -- sh -c 'tool $GIVEN' </dev/null") == "tool in env: 1\n"
    until(lambda: cluster.read("alive"))
    if runtime != "apptainer":
        assert "ran as ci" in cluster.run(f"aicrun step --in {key} -- cat /secret").stderr
    cluster.sh(f"aicrun cleanup --run {key}")
    cluster.assert_nothing_left()


@ON_EVERY_RUNTIME
def test_a_shell_enters_the_commands_container_while_it_runs_and_after_it_has_failed(cluster, runtime):
    cluster.sh("docker save -o image.tar rig/busybox")
    command = f"sh -c 'echo ran >>/tmp/runs; echo started; {GATE}; exit 7'"
    run = cluster.spawn(
        f"{only(cluster, runtime)}; exec aicrun submit --grace 0 --keep-on-failure 5m --in-image ./image.tar -- {command}"
    )
    run.await_output("started")
    look = f"aicrun shell {run.key} -- sh -c 'cat /tmp/runs; ls /bin/busybox; touch go'"
    assert cluster.sh(look) == "ran\n/bin/busybox\n"
    assert run.wait() == 7 and "the job is kept" in run.stderr
    assert cluster.sh(look) == "ran\n/bin/busybox\n"
    cluster.sh(f"aicrun cleanup --run {run.key}")
    cluster.assert_nothing_left()
    assert runtime != "podman" or cluster.sh("podman ps -aq") == ""


@pytest.mark.thorough
def test_what_is_exported_to_the_job_arrives_in_the_image(cluster):
    show = "echo $A/$B/$HIDDEN/$PATH"
    cluster.write("plain.sh", f"#!/bin/sh\n#SBATCH --gpus 0\n{show}")
    cluster.write("line.sh", f"#!/bin/sh\n#SBATCH --export=ALL,A=1,B=2\n{show}")
    cluster.write("file", "A=1\nPATH=/usr/bin:/bin:/run/rig/bin\n")
    submit, inside = "aicrun submit --in-image rig/busybox", f"-- sh -c '{show}'"
    for line in (
        f"{submit} --export=ALL,A=1,B=2 {inside}",
        f"B=2 {submit} --export=A=1,B,PATH {inside}",
        f"{submit} -- line.sh",
        f"SBATCH_EXPORT=ALL,A=1,B=2 {submit} -- plain.sh",
        f"B=2 {submit} --export-file=file --env B {inside}",
        "sbatch -QW -o out --export=ALL,A=1,B=2 --wrap 'aicrun exec --in-image rig/busybox -- ./plain.sh'; cat out",
    ):
        assert cluster.sh(f"export HIDDEN=1; {line}") == "1/2///bin\n", line


@pytest.mark.thorough
@ON_EVERY_RUNTIME
def test_programs_find_their_cache_whatever_home_and_variables_the_image_has(cluster, runtime):
    image = build(cluster, "homely", "ENV HOME=/tmp/jovyan HF_HOME=/data")
    start = f"{only(cluster, runtime)}; aicrun exec --scheduler local --gpus 0 --in-image {image}"
    start += f" --cache {runtime}-hf:~/.cache/huggingface --cache {runtime}"
    write = f"echo model >$HF_HOME/file; echo wheel >~/.cache/{runtime}/file"
    cluster.sh(f"{start} --as-root -- sh -ec '{write}'")
    read = f"cat $HF_HOME/file ~/.cache/{runtime}/file; echo $RAY_TMPDIR"
    assert cluster.sh(f"{start} --scratch -- sh -c '{read}'") == "model\nwheel\n/tmp\n"
