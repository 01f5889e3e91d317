"""Every way of starting a container, on the real engines. The job holds renderD128 and renderD134."""

import pytest

from tests.rig.cluster import GPU_FLAGS, STUBBORN, TOOLS, seen
from tests.variants import thorough
from tests.waiting import until

BOTH, FIRST, SECOND = ["renderD128", "renderD134"], ["renderD128"], ["renderD134"]
unconstrained = pytest.mark.cluster(constrain="no")
needs_apptainer = pytest.mark.skipif(not (TOOLS / "bin/apptainer").exists(), reason="apptainer is not installed")


def results(cluster, lines, before=""):
    """What ROCr saw for each line of a script under exec, or its exit code."""
    cluster.neighbour()
    cluster.write("script", "#!/bin/bash\n" + "\n".join(f'{line} || echo "exit $?"; echo ---' for line in lines))
    cluster.output = cluster.in_job(f"{before}\naicrun exec --grace 0 -- ./script")
    parts = cluster.output.split("---\n")[: len(lines)]
    return dict(
        zip(lines, (int(part.split()[-1]) if "\nexit " in f"\n{part}" else seen(part) for part in parts), strict=True)
    )


def check(cluster, template, expected, before=""):
    wanted = {template.format(options): gpus for options, gpus in expected.items()}
    assert results(cluster, list(wanted), before) == wanted, cluster.output


def test_every_way_of_asking_for_gpus(cluster):
    check(
        cluster,
        "docker run --rm {} rig/rocm hsa-agents",
        {
            "--device=/dev/kfd --device=/dev/dri/ --group-add render --user 1000": BOTH,
            "--device /dev/kfd": BOTH,
            "--device /dev/dri:/dev/dri:rwm": BOTH,
            "--device /dev/dri/renderD134:/dev/dri/renderD128": SECOND,
            "--device /dev/dri/by-path/pci-0000:90:00.0-render": SECOND,
            "--device /dev/dri/card1": FIRST,
            "-v /dev/dri:/dev/dri --device-cgroup-rule 'c 226:* rwm'": BOTH,
            "--mount type=bind,src=/dev/dri,dst=/dev/dri": BOTH,
            "-v /dev:/dev --user 1000": BOTH,
            "-v /dev:/dev --device-cgroup-rule 'a *:* rwm'": BOTH,
            "--gpus all": BOTH,
            "--gpus 1": FIRST,
            "--gpus '\"device=1\"'": SECOND,
            "--device amd.com/gpu=all": BOTH,
            "--device amd.com/gpu=1": SECOND,
            "--runtime=amd -e AMD_VISIBLE_DEVICES=3-4": BOTH,
            "--device /dev/dri/renderD130": 125,
            "--gpus 3": 125,
            "--device /dev/fuse": 1,  # it asked for no GPU, so it has no /dev/kfd
        },
    )
    assert "It owns: /dev/dri/renderD128 /dev/dri/renderD134" in cluster.output


def test_an_images_own_variables_get_no_gpu_from_amds_runtime(cluster):
    """As the default runtime, it adds the GPUs that the container's variables name."""
    given = "AMD_VISIBLE_DEVICES=all DOCKER_RESOURCE_AMD_GPU=0,1"
    cluster.sh(f"docker import -c 'ENV PATH=/bin {given}' {cluster.dir}/image.tar greedy")
    cluster.write("compose.yaml", "services: {app: {image: greedy, network_mode: none}}")
    starts = ["docker run --rm greedy", f"/usr/bin/docker run --rm {GPU_FLAGS} greedy"]
    starts += ["docker compose run --rm -T app"] if (TOOLS / "bin/docker-compose").exists() else []
    script = "; ".join(f"{start} env" for start in starts)
    output = cluster.in_job(f"aicrun exec -- sh -c '{script}'; aicrun exec --in-image greedy -- env")
    values = [line.partition("=")[2] for line in output.splitlines() if line.startswith(("AMD_VIS", "DOCKER_RES"))]
    assert values == ["none", "none"] * (len(starts) + 1), output


def test_masks_keep_their_meaning_within_the_job(cluster):
    cluster.write("host.env", "# from the runner\nROCR_VISIBLE_DEVICES=3,4\n")
    check(
        cluster,
        f"docker run --rm {GPU_FLAGS} {{}} rig/rocm hsa-agents",
        {
            "-e ROCR_VISIBLE_DEVICES": BOTH,
            "-e ROCR_VISIBLE_DEVICES=$SLURM_JOB_GPUS": BOTH,
            "-ieROCR_VISIBLE_DEVICES=1": SECOND,
            "-e ROCR_VISIBLE_DEVICES=1,0": BOTH[::-1],
            "-e ROCR_VISIBLE_DEVICES=${ROCR_VISIBLE_DEVICES#*,}": SECOND,
            "--env-file host.env": BOTH,
            "--env-file <(echo ROCR_VISIBLE_DEVICES=1)": SECOND,
            "-e ROCR_VISIBLE_DEVICES=2": 125,
        },
    )


def test_an_env_file_from_a_pipe_still_reaches_the_container(cluster):
    assert "kept" in cluster.in_job(
        "aicrun exec -- bash -c 'docker run --rm --env-file <(echo A=kept) rig/busybox env'"
    )


@pytest.mark.thorough
def test_the_whole_grammar_and_what_may_stand_in_front(cluster):
    cluster.neighbour()
    tail = f"{GPU_FLAGS} rig/rocm sh -c 'hsa-agents; echo $0' --privileged"
    heads = [
        "sudo -E /usr/bin/docker run --rm",
        "timeout -k 5 60 env A=1 docker -H unix:///run/docker.sock --log-level=warn container run --rm -iw/",
    ]
    output = cluster.in_job("\n".join(f"aicrun exec -- {head} {tail}" for head in heads))
    assert seen(output) == BOTH * 2 and output.count("--privileged\n") == 2
    cluster.assert_nothing_left()


def test_docker_exec_and_create(cluster):
    lines = {
        f"docker create --name c1 {GPU_FLAGS} rig/rocm sleep 300 && docker start c1 && docker exec c1 hsa-agents": BOTH,
        "docker exec -e ROCR_VISIBLE_DEVICES c1 hsa-agents": BOTH,
        "docker exec -e ROCR_VISIBLE_DEVICES=3,4 c1 hsa-agents": BOTH,
        "docker container exec -e ROCR_VISIBLE_DEVICES=1 c1 hsa-agents": SECOND,
        "docker exec -e ROCR_VISIBLE_DEVICES=5 c1 hsa-agents": 125,
    }
    check(cluster, "{}", lines)


def test_other_verbs_keep_their_streams_and_do_not_load_aicrun(cluster):
    cluster.write(
        "script",
        "#!/bin/sh\ndocker save rig/busybox | docker load; export AICRUN_DEBUG=1; docker ps; docker rm x || true",
    )
    output = cluster.in_job("aicrun exec -- ./script")
    assert "Loaded image: rig/busybox" in output and "CONTAINER ID" in output and output.count("becoming") == 1


def test_a_monitor_can_be_exempted_and_that_is_logged(cluster):
    [gpus] = results(cluster, [f"docker run --rm -l aicrun.gpus=all {GPU_FLAGS} rig/rocm hsa-agents"]).values()
    assert len(gpus) == 8 and "so it is not fenced" in cluster.output


def test_a_neighbours_container_cannot_be_disturbed_entered_or_replaced(cluster):
    theirs = cluster.neighbour(container=True)
    verbs = ["restart neighbour", "pause neighbour", "rename neighbour x", "exec neighbour true"]
    lines = [f"docker {verb}" for verb in verbs]
    lines.append("AICRUN_GATE=false aicrun exec -- docker run --name neighbour rig/busybox true")
    cluster.write("script", "#!/bin/sh\n" + "\n".join(f"{line}; echo exit $?" for line in lines))
    output = cluster.in_job("aicrun exec -- ./script")
    assert output.count("exit 125") == output.count(f"belongs to job {theirs.id} of other") == len(lines)
    cluster.assert_nothing_left()


def test_removing_all_of_ones_own_containers_spares_the_guard(cluster):
    cluster.write(
        "script",
        "#!/bin/sh -e\ndocker run -d rig/busybox sleep 300; docker rm -f $(docker ps -aq); docker ps --format 'left {{.Names}}'",
    )
    [left] = [line for line in cluster.in_job("aicrun exec -- ./script").splitlines() if line.startswith("left")]
    assert left.startswith("left aicrun-guard-")


def test_a_name_held_by_ones_own_dead_job_is_freed(cluster):
    job = cluster.sbatch(
        f"docker run --name server $(aicrun docker-flags) rig/busybox {STUBBORN}; true", "--gres=gpu:1"
    )
    cluster.sh(f"scancel {job.await_output('started').id}")
    job.wait()
    output = cluster.in_job("aicrun exec -- docker run --name server rig/busybox echo mine now")
    assert f"removed container server, left by job {job.id}" in output and "mine now" in output


def import_into_podman(cluster, sudo=""):
    cluster.sh(f"{sudo} podman image exists rig/rocm || {sudo} podman import -q {cluster.dir}/rocm.tar rig/rocm")


@pytest.mark.parametrize(
    "traits", [None, thorough(None, marks=pytest.mark.cluster(topology="partitioned"))], ids=["uuids", "ordinals"]
)
def test_privileged_is_confined_by_mask_dropped_or_refused(cluster, traits):
    """With rootful podman: Docker cannot start a privileged container without CAP_SYS_RESOURCE."""
    import_into_podman(cluster, "sudo")
    cluster.neighbour()
    run = "aicrun exec -- sudo podman run --rm --privileged {} rig/rocm sh -c 'hsa-agents; echo nodes $(ls /dev/dri | grep -c render)'"
    output = cluster.in_job(
        f"""
        {run.format("")}; {run.format("-e ROCR_VISIBLE_DEVICES=1")}
        AICRUN_PRIVILEGED=drop {run.format("")}
        AICRUN_PRIVILEGED=refuse {run.format("")} || echo exit $?
        """
    )
    ours = cluster.gpus(3, 2)
    assert seen(output) == ours + ours[1:] + ours
    assert output.count("advisory") == 2 and output.count("nodes 2\n") == 1 and "exit 125" in output


@unconstrained
def test_rootless_podman(cluster):
    import_into_podman(cluster)
    expected = {
        f"{GPU_FLAGS} --group-add video": BOTH,
        "--device amd.com/gpu=1": SECOND,
        "-v /dev:/dev": BOTH,
        "--privileged": BOTH,
    }
    check(cluster, "podman run --rm {} rig/rocm hsa-agents", expected)


@pytest.mark.thorough
def test_rootless_podman_shows_no_stale_container(cluster):
    import_into_podman(cluster)
    script = f"aicrun exec --grace 1 -- podman run {GPU_FLAGS} rig/rocm {STUBBORN}"
    for line, sweeps in ((f"exec {script}", False), (f"{script}; true", True)):
        job = cluster.sbatch(line, "--gres=gpu:1").await_output("started")
        cluster.sh(f"scancel {job.id}")
        job.wait()
        if sweeps:
            cluster.in_job("aicrun exec -- true")
        until(lambda: cluster.sh("podman ps -aq") == "")


@needs_apptainer
@unconstrained
def test_apptainer(cluster):
    expected = {
        "--rocm": BOTH,
        "--rocm --cleanenv": BOTH,
        "--rocm --contain": BOTH,
        "-C -B /tmp,/dev/kfd,/dev/dri": BOTH,
        "-C --bind /dev/dri/renderD134": SECOND,
        "--rocm -e --env A=1,ROCR_VISIBLE_DEVICES=1": SECOND,
        "--rocm -e --env ROCR_VISIBLE_DEVICES=7": 125,
    }
    check(cluster, f"apptainer -s exec {{}} {cluster.dir}/rocm /bin/hsa-agents", expected)


def test_a_login_shell_a_scrubbed_environment_and_slurms_usual_mask_line_stay_fenced(cluster):
    run = f"docker run --rm {GPU_FLAGS} -e CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES rig/rocm hsa-agents"
    check(cluster, "{}", {f"bash -lc '{run}'": BOTH, f"env -i PATH=$PATH {run}": BOTH})


def test_a_container_made_without_aicrun_is_not_started_with_all_gpus(cluster):
    cluster.sh(f"docker create --name old {GPU_FLAGS} rig/rocm hsa-agents; docker create --name plain rig/busybox true")
    check(cluster, "docker start -a {}", {"old": 125, "plain": []})


def test_the_srun_shim_keeps_sruns_search_and_the_users_mask(cluster):
    cluster.write("prog", "#!/bin/sh\necho mask $HIP_VISIBLE_DEVICES")
    assert cluster.in_job("aicrun exec -- sh -c 'srun prog; HIP_VISIBLE_DEVICES=1 srun prog'") == "mask 0,1\nmask 1\n"
