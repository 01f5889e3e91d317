"""Container command lines through the fence. The job holds renderD128 and renderD134: ids 3,4 and ordinals 0,6."""

import re
import shlex
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aicrun.containers import daemon, shims
from aicrun.containers.cli import docker, launch, parsing
from aicrun.containers.engine import Engine
from aicrun.errors import AicrunError, Refusal
from aicrun.programs import Reply
from aicrun.schedulers import batch
from tests.rig.cluster import TOOLS
from tests.unit.machines import Host, owner, shared_cases

OWNED = ["renderD128", "renderD134"]
U128, U134 = "GPU-00a1c0001a1c0001", "GPU-00a1c0007a1c0007"


@pytest.fixture(autouse=True)
def no_daemon(monkeypatch):
    """Whatever daemon this machine has must not be asked."""
    monkeypatch.setattr(Engine, "endpoint", lambda _: "unix:///nonexistent")


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    return {name: Host(tmp_path_factory.mktemp(name), name) for name in ("shuffled", "partitioned")}


@pytest.fixture
def fence(hosts):
    return lambda line, owned=OWNED, **how: (
        launch.prepare(shlex.split(line), owner(hosts["shuffled"], owned, **how)).argv
    )


def masks_in(argv):
    found = (re.fullmatch(r"--env=(ROCR|HIP|CUDA|GPU)_\w+=(.*)", word) for word in argv)
    return " ".join(f"{match[1]}={match[2]}" for match in found if match)


def test_whole_dri_becomes_the_jobs_nodes_and_the_rest_stays(fence):
    argv = fence(
        "docker run -it --device=/dev/kfd --device /dev/dri --device /dev/infiniband --group-add video img --device /dev/dri"
    )
    assert [word for word in argv if not word.startswith("--label")] == shlex.split(
        "docker run --device=/dev/kfd --device=/dev/dri/renderD128 --device=/dev/dri/renderD134 --group-add=44"
        " --group-add=110 --env=AMD_VISIBLE_DEVICES=none -it --device /dev/infiniband img --device /dev/dri"
    )


def test_only_a_container_that_exec_wraps_gets_gpus_unasked(fence):
    assert "--device=/dev/kfd" in fence("docker run img")
    assert "--device=/dev/kfd" not in fence("docker run img", direct=False)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", ""),
        ("HIP=1", "HIP=1"),
        ("HIP=3,4", "HIP=0,1"),
        ("HIP=0,6", "HIP=0,1"),
        ("CUDA=-1", "CUDA=-1"),
        (f"HIP={U134}", "HIP=1"),
        (f"ROCR={U134},{U128}", "ROCR=1,0 HIP=0,1"),
        ("ROCR=1 CUDA=1", "ROCR=1 HIP=0 CUDA=0"),
        ("ROCR=1 HIP=0,1", "ROCR=1 HIP=0"),
        ("ROCR=3,4 HIP=1 CUDA=0", "ROCR=0,1 HIP=1 CUDA=1"),
    ],
)
def test_masks(fence, given, expected):
    options = " ".join(f"-e {entry.replace('=', '_VISIBLE_DEVICES=')}" for entry in given.split())
    assert masks_in(fence(f"docker run {options} img")) == expected


@pytest.mark.parametrize(
    ("options", "direct", "expected"),
    [
        ("", True, "HIP=0,1"),
        ("", False, "HIP=-1"),
        ("--device /dev/dri/renderD134", True, "HIP=0"),
        ("-e CUDA_VISIBLE_DEVICES=1", True, "HIP=1 CUDA=1"),
        ("-e ROCR_VISIBLE_DEVICES=1", True, "ROCR=1 HIP=0"),
    ],
)
@pytest.mark.parametrize("start", ["podman run", "docker run --device-cgroup-rule 'a *:* rwm'"])
def test_without_a_device_cgroup_hips_mask_gives_pytorch_its_count(
    fence, monkeypatch, start, options, direct, expected
):
    monkeypatch.setattr("os.getuid", lambda: 4242)
    assert masks_in(fence(f"{start} {options} img", direct=direct)) == expected


@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        ("", []),
        ("--runtime amd", OWNED),
        ("-e AMD_VISIBLE_DEVICES=1", OWNED[1:]),
        ("-e DOCKER_RESOURCE_GPU=all", OWNED),
    ],
)
def test_amds_runtime_is_left_no_gpu_to_add(fence, options, nodes):
    line = " ".join(fence(f"docker run {options} img", direct=False))
    assert set(re.findall(r"(?:AMD_VISIBLE_DEVICES|DOCKER_RESOURCE_GPU)=(\S*)", line)) == {"none"}
    assert re.findall(r"renderD\d+", line.partition("--label")[0]) == nodes


def test_a_privileged_container_gets_masks_for_the_whole_machine(fence):
    assert (
        masks_in(fence("docker run --privileged -e CUDA_VISIBLE_DEVICES=1 img")) == f"ROCR={U128},{U134} HIP=1 CUDA=1"
    )
    assert masks_in(fence("docker run --privileged img", owned=[])) == "ROCR=-1 HIP=-1"


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (
            '{"SecurityOptions": ["name=rootless", "name=cgroupns"], "CgroupDriver": "systemd"}',
            f"ROCR={U128},{U134} HIP=0,1",
        ),
        ('{"SecurityOptions": null, "CgroupDriver": "cgroupfs"}', ""),
        ('{"SecurityOptions": null, "CgroupDriver": "", "ServerErrors": ["down"]}', ""),
    ],
    ids=["rootless", "rootful", "down"],
)
def test_a_daemon_without_a_socket_is_asked_what_it_is(fence, monkeypatch, answer, expected):
    monkeypatch.setattr(daemon, "_known", {})
    monkeypatch.setattr(Engine, "endpoint", lambda _: "tcp://localhost:2375")
    monkeypatch.setattr(Engine, "call", lambda *_, **__: Reply(0, answer, ""))
    assert masks_in(fence("docker run -v /dev:/dev img")) == expected


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("-e HIP_VISIBLE_DEVICES=3", "does not name GPUs of job 812"),
        ("-e HIP_VISIBLE_DEVICES=", "is empty"),
        ("-e ROCR_VISIBLE_DEVICES=GPU-00a1c0003a1c0003", "does not name GPUs"),
        ("--device-cgroup-rule 'c 226:130 rw'", "renderD130, which job 812 does not own"),
        ("-v /dev/dri/../dri/card3:/x", "card3, which job 812 does not own"),
        ("--device /dev", "every GPU"),
        ("--brand-new-flag", "--brand-new-flag is unknown"),
        ("--name", "names no image"),
        ("--env-file missing.env", "missing.env: No such file"),
    ],
)
def test_refusals(fence, options, complaint):
    with pytest.raises(AicrunError, match=complaint):
        fence(f"docker run {options} img")


def test_an_unknown_prefix_option_is_refused_only_before_a_container_command():
    assert parsing.find_command(["sudo", "-Z", "make"], shims.CONTAINER_PROGRAMS) is None
    with pytest.raises(Refusal):
        parsing.find_command(["env", "-S", "docker run img"], shims.CONTAINER_PROGRAMS)


def test_prune_leaves_other_jobs_containers(fence):
    assert fence("docker container prune -f")[3:] == ["--filter=label=aicrun.scope=job812", "-f"]


UNRELATED = [
    ["--rm"],
    ["-it"],
    ["-w", "--device"],
    ["--name=x"],
    ["-v", "/a:/b"],
    ["-e", "A=--gpus"],
    ["--device", "/dev/infiniband"],
    ["-p80:80"],
]
numbers = st.lists(st.sampled_from(["0", "1", "2", "3", "4", "6", "-1", U128, U134]), min_size=1, max_size=2).map(
    ",".join
)
node = st.sampled_from(
    [
        "/dev/kfd",
        "/dev/dri",
        "/dev/dri/",
        "/dev/dri/card1",
        *(f"/dev/dri/renderD{n}" for n in (128, 128, 134, 134, 130)),
    ]
)
asking = st.one_of(
    node.map(lambda path: ["--device", path]),
    node.map(lambda path: [f"--volume={path}:{path}"]),
    numbers.map(lambda ids: [f'--gpus="device={ids}"']),
    st.tuples(st.sampled_from(["ROCR", "HIP", "CUDA", "AMD"]), numbers).map(
        lambda pair: ["-e", "{}_VISIBLE_DEVICES={}".format(*pair)]
    ),
    st.sampled_from(
        [
            ["--privileged"],
            ["--gpus", "all"],
            ["--gpus=1"],
            ["--runtime=amd"],
            ["--group-add", "video"],
            ["-v", "/dev:/dev"],
        ]
    ),
)


def may_be_refused(option):
    """It names another job's node, or GPUs by anything but the first one's number."""
    return bool(re.search(r"renderD130|card1|(DEVICES|device)=(?!0\"?$)", " ".join(option)))


@given(
    st.lists(st.sampled_from(UNRELATED) | asking, max_size=6),
    st.lists(asking, max_size=2),
    st.sampled_from(["shuffled", "partitioned"]),
    st.booleans(),
)
def test_whatever_the_arguments(hosts, options, after, topology, direct):
    tail = ["img", *(word for option in after for word in option)]
    here = owner(hosts[topology], OWNED, direct=direct)
    try:
        once = launch.prepare(["docker", "run", *(word for option in options for word in option), *tail], here).argv
    except Refusal:
        assert any(map(may_be_refused, options)), "nothing here names a GPU that the job lacks"
        return
    head = once[: -len(tail)]
    assert once[-len(tail) :] == tail
    assert set(re.findall(r"/dev/dri[/\w]*", " ".join(head))) <= {
        "/dev/dri/card1",
        *(f"/dev/dri/{name}" for name in OWNED),
    }
    remaining = iter(head)
    assert all(word in remaining for option in options if option in UNRELATED for word in option)

    masks = {name: value.split(",") for name, value in (entry.split("=") for entry in masks_in(head).split())}
    if "--privileged" in head:
        assert set(masks["ROCR"]) <= {"-1", U128, U134, "0", "6"}
    if "ROCR" in masks:  # Ray needs HIP's too, and PyTorch one that is no longer
        assert len(masks["HIP"]) <= len(masks["ROCR"])
    assert masks.get("HIP", masks.get("CUDA")) == masks.get("CUDA", masks.get("HIP"))  # vLLM
    assert launch.prepare(once, here).argv == once


@given(
    st.lists(
        st.text(max_size=12)
        | st.sampled_from(["run", "exec", "--", "-e", "--gpus", "--mount", "--device", "-v", "rm", "img"]),
        max_size=7,
    )
)
def test_no_argument_list_crashes_an_adapter(hosts, words):
    for program in ("docker", "podman", "apptainer"):
        try:
            assert launch.prepare([program, "run", *words], owner(hosts["shuffled"], OWNED)).argv[0] == program
        except AicrunError as error:
            assert str(error)


@pytest.mark.parametrize(
    "case", shared_cases("command-lines.json", "cases"), ids=lambda case: "-".join(case["tags"][:3])
)
def test_real_command_lines(hosts, case):
    argv, image = case["argv"], case["image_index"]
    if argv[0] == "srun":  # the shim wraps the task, which then comes through here
        given, task = batch.SRUN.scan(argv[1:])
        assert task[0] in ("bash", "singularity", "rocm-smi") and ("pyxis" in case["tags"]) == any(
            o.name == "container-image" for o in given
        )
        argv, image = task, None if "pyxis" in case["tags"] or image is None else image - len(argv) + len(task)
    command = parsing.find_command(argv, shims.CONTAINER_PROGRAMS)
    if command is None:
        assert argv[0] in ("bash", "rocm-smi") or "enroot" in argv
    elif image is None:
        assert command.name == "docker-compose" or docker.split(command)[1] in (["compose"], ["exec"], ["rm"])
    else:
        grammar = parsing.RUN if command.name in ("docker", "podman") else parsing.APPTAINER_EXEC
        assert grammar.scan(command.arguments[1:])[1] == argv[image:]
        everything = [f"renderD{minor}" for minor in range(128, 138)]
        local = [word.replace("/proj/job.env", "/dev/null").replace("0x0123456789ABCDEF", "1") for word in argv]
        fenced = launch.prepare(local, owner(hosts["partitioned"], everything)).argv
        assert fenced[image - len(argv) :] == argv[image:] and not {"/dev/dri", "--device=/dev/dri"} & set(
            fenced[: image - len(argv)]
        )


CLIENTS = [
    ("docker", parsing.DOCKER),
    ("/usr/bin/docker run", parsing.RUN),
    *(
        (f"{client} {verb}", grammar)
        for client in ("docker", "podman")
        for verb, grammar in [
            ("run", parsing.RUN),
            ("create", parsing.RUN),
            ("exec", parsing.EXEC),
            ("stop", parsing.LIFECYCLE),
            ("kill", parsing.LIFECYCLE),
            ("rm", parsing.REMOVE),
        ]
    ),
    ("podman", parsing.PODMAN),
    (f"{TOOLS}/bin/docker-compose", parsing.COMPOSE),
    *((f"{TOOLS}/bin/docker-compose {verb}", parsing.COMPOSE_UP) for verb in ("up", "create")),
    (f"{TOOLS}/bin/docker-compose run", parsing.COMPOSE_RUN),
    *((f"{TOOLS}/bin/apptainer {verb}", parsing.APPTAINER_EXEC) for verb in ("exec", "run", "shell", "instance start")),
]


@pytest.mark.parametrize(("client", "grammar"), CLIENTS, ids=[client.rpartition("/bin/")[2] for client, _ in CLIENTS])
def test_the_option_tables_match_the_installed_clients_help(client, grammar):
    try:
        text = subprocess.run([*client.split(), "--help"], capture_output=True, text=True).stdout
    except FileNotFoundError:
        pytest.skip(f"{client} is not installed")
    documented = re.findall(r"(?m)^ {2}(?:-(\w), | {4})--([\w-]+)( \S)?", text)
    assert documented
    for letter, name, value in documented:
        for spelling in filter(None, (letter, name)):
            assert grammar.spellings.get(spelling, ("", "missing"))[1] == ("valued" if value else "flag"), spelling
