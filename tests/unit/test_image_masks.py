"""An image's own masks, through every reader. The job holds renderD128 and renderD134: ids 3,4 and ordinals 0,6."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from aicrun import programs
from aicrun.containers import labels
from aicrun.containers.cli import apptainer, docker, parsing
from aicrun.containers.engine import Engine
from aicrun.containers.gate import containers
from aicrun.containers.gate.specs import DockerSpec, LibpodSpec
from aicrun.containers.images.store import Store
from aicrun.errors import Refusal
from aicrun.gpus import masks
from tests.unit.machines import Host, owner

FIRST, SECOND = BOTH = ["renderD128", "renderD134"]
ENGINE = Engine("docker", ("docker",), {})
# The image's masks, the user's, and the GPUs that the container sees. A bare name unsets.
CASES = [
    ("", "", BOTH),
    ("HIP=0", "", [FIRST]),
    ("CUDA=1", "", [SECOND]),
    ("ROCR=1", "", [SECOND]),
    ("ROCR=1,0 HIP=0", "", [SECOND]),
    ("ROCR=3,4", "", BOTH),
    ("HIP=0,6", "", BOTH),
    ("CUDA=", "", BOTH),
    ("HIP=-1", "", []),
    ("ROCR=4,5,6,7", "", "The image img sets ROCR_VISIBLE_DEVICES=4,5,6,7"),
    ("HIP=0,1,2,3,4,5,6,7", "", "--env=HIP_VISIBLE_DEVICES=0,1"),
    ("HIP=", "", "is empty"),
    ("ROCR=4,5,6,7", "ROCR=1", [SECOND]),
    ("HIP=0", "HIP=0,1", BOTH),
    ("HIP=7", "HIP", BOTH),
    ("HIP=0", "HIP CUDA=1", [SECOND]),
    ("ROCR=1,0", "HIP=1", [FIRST]),
    ("HIP=0", "HIP=7", "^(?!(?s:.*)The image)HIP_VISIBLE_DEVICES=7"),
]


def entries(short):
    return ["_VISIBLE_DEVICES".join([name, "".join(rest)]) for name, *rest in (w.partition("=") for w in short.split())]


def assigned(written):
    return dict(entry.split("=", 1) for entry in written if "=" in entry)


def values_of(option, words):
    return assigned(word.removeprefix(f"--{option}=") for word in words if word.startswith(f"--{option}="))


def by_line(job, given, privileged):
    words = [*(f"--env={entry}" for entry in given), f"--privileged={privileged}"]
    command = parsing.find_command(["env", "-i", "docker", "run", *words], ["docker"])
    decided, added, _ = docker._fence(command, "img", parsing.RUN.scan(words)[0], ENGINE, job)
    return values_of("env", added), job.labels_for(decided, detaches=False) | values_of("label", added)


def view_of(job):
    job.gate = SimpleNamespace(engine=ENGINE)
    return SimpleNamespace(
        owner=job, gate=job.gate, api=None, labels_for=lambda _, decided: job.labels_for(decided, detaches=False)
    )


def by_line_and_gate(job, given, privileged):
    view = view_of(job)
    env, marks = by_line(job, given, privileged)
    spec = DockerSpec({"Image": "img", "Env": [f"{name}={value}" for name, value in env.items()], "Labels": marks})
    containers._fence_image(spec, set(marks.get(labels.MENTIONED, "").split()), view)
    return spec.variables()


def by_gate(job, spec):
    view = view_of(job)
    containers._fence_image(spec, containers._fence(spec, view), view)
    return spec.variables()


def by_docker_api(job, given, privileged):
    host = {"Devices": [{"PathOnHost": "/dev/dri"}], "Privileged": privileged}
    return by_gate(job, DockerSpec({"Image": "img", "Env": given, "HostConfig": host}))


def by_podman_api(job, given, privileged):
    variables = {"env": assigned(given), "unsetenv": [entry for entry in given if "=" not in entry]}
    request = {"image": "img", "devices": [{"path": "/dev/dri"}], "privileged": privileged}
    return by_gate(job, LibpodSpec(request | variables))


def by_apptainer(job, given, privileged):
    if len(assigned(given)) < len(given):
        return None  # It has no words to unset a variable.
    words = ["exec", *([] if privileged else ["--contain"]), *(f"--env={entry}" for entry in given), "img"]
    command = parsing.find_command(["env", "-i", "apptainer", *words], ["apptainer"])
    return values_of("env", apptainer.prepare(command, job).argv)


READERS = {
    "command line": lambda *given: by_line(*given)[0],
    "command line and gate": by_line_and_gate,
    "Docker's API": by_docker_api,
    "podman's API": by_podman_api,
    "apptainer": by_apptainer,
}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return Host(tmp_path_factory.mktemp("host"), "shuffled")


@pytest.fixture
def sees(host, monkeypatch):
    """Return the GPUs that a container of an image with these masks sees."""
    monkeypatch.setattr(Engine, "endpoint", lambda _: "unix:///nonexistent")

    def find(reader, own, given="", *, privileged=False, owned=BOTH, marks=None):
        job = owner(host, owned, privileged="mask")
        job.record, job.before_create = Mock(), Mock()
        monkeypatch.setattr(Store, "configuration", lambda *_: {"Env": entries(own), "Labels": marks})
        monkeypatch.setattr(programs, "call", lambda *_, **__: programs.Reply(0, "\n".join(entries(own)), ""))
        env = READERS[reader](job, entries(given), privileged)
        in_sight = job.machine.gpus if privileged else job.context.allocation.gpus
        machine = SimpleNamespace(vendor="amd", reachable=in_sight)
        return env and [gpu.name for gpu in masks.shown(assigned(entries(own)) | env, machine)]

    return find


@pytest.mark.parametrize("privileged", [False, True], ids=["own GPUs", "every GPU in sight"])
@pytest.mark.parametrize("reader", READERS)
def test_an_images_masks_follow_the_rule_of_those_that_are_passed(sees, reader, privileged):
    for own, given, expected in CASES:
        if isinstance(expected, str):
            with pytest.raises(Refusal, match=expected):
                sees(reader, own, given, privileged=privileged)
        elif (seen := sees(reader, own, given, privileged=privileged)) is not None:
            assert seen == expected, (own, given)
            assert given or sees(reader, "", own, privileged=privileged) == seen


@pytest.mark.parametrize("reader", ["command line", "command line and gate"])
def test_an_images_mask_is_harmless_without_gpus_and_void_in_a_committed_container(sees, reader):
    assert sees(reader, "ROCR=4,5 HIP=0", privileged=True, owned=[]) == []
    assert sees(reader, "ROCR=GPU-00a1c0003a1c0003 HIP=0", marks={labels.VIEW: ""}) == BOTH


@pytest.mark.parametrize("reader", READERS)
def test_a_note_says_when_an_images_mask_hides_a_gpu(sees, reader, capfd):
    sees(reader, "HIP=0,1", "")
    sees(reader, "ROCR=0,1", "HIP=0")
    assert capfd.readouterr().err == ""
    sees(reader, "HIP=0")
    assert "sees 1 of its 2 GPUs.\n  The image img sets HIP_VISIBLE_DEVICES=0" in capfd.readouterr().err
