import pytest

from aicrun.errors import Refusal
from aicrun.schedulers import detect
from aicrun.settings import Settings
from tests.unit.machines import Host, names

DEVICES, ISOLATION = "/etc/podinfo/gha-render-devices", "/etc/podinfo/gha-gpu-isolation-settings"


def minors(host):
    return [int(name[7:]) for name in names(detect.allocation_of(*detect.survey(Settings(), host)).gpus)]


@pytest.mark.parametrize(
    ("path", "content", "expected"),
    [
        (
            DEVICES,
            "--group-add 992 --device /dev/dri/renderD134 --device=/dev/dri/renderD129 --cpuset-cpus 0-9",
            [129, 134],
        ),
        (DEVICES, "--device '/dev/dri/renderD130:/dev/dri/renderD128' \\\r\n# --device /dev/dri/renderD131\r\n", [130]),
        (DEVICES, "# für uns\n--device /dev/dri/renderD130\n".encode("latin-1"), [130]),
        (DEVICES, "--device /dev/dri", []),
        (DEVICES, "", []),
        (ISOLATION, '\ufeffexport ROCR_VISIBLE_DEVICES="2, 3"\r\nOTHER=1\r\n', [130, 131]),
        (ISOLATION, "--rm -e ROCR_VISIBLE_DEVICES=1,7 -e OTHER=2", [129, 135]),
        (ISOLATION, "ROCR_VISIBLE_DEVICES 5", [133]),
        (ISOLATION, "HIP_VISIBLE_DEVICES=4\nGPU_DEVICE_ORDINAL=0", [132]),
        (ISOLATION, "ROCR_VISIBLE_DEVICES=4,5\nHIP_VISIBLE_DEVICES=1", [133]),
        (ISOLATION, "ROCR_VISIBLE_DEVICES=4,5\nHIP_VISIBLE_DEVICES=4,5", [132, 133]),
        (ISOLATION, "ROCR_VISIBLE_DEVICES=GPU-00A1C0003A1C0003", [130]),
        (ISOLATION, "ROCR_VISIBLE_DEVICES=\nHIP_VISIBLE_DEVICES=", []),
    ],
)
def test_the_files_as_people_write_them(tmp_path, path, content, expected):
    assert minors(Host(tmp_path, "shuffled").put(path, content)) == expected


def test_an_env_file_without_a_mask_leaves_it_to_the_device_plugin(tmp_path):
    assert minors(Host(tmp_path, "shuffled", allowed=["renderD133"]).put(ISOLATION, "")) == [133]


def test_a_runner_with_no_gpu_of_its_own_passes_on_those_of_its_sidecar(tmp_path):
    assert minors(Host(tmp_path, "shuffled", allowed=[]).put(DEVICES, "--device /dev/dri/renderD133")) == [133]


@pytest.mark.parametrize(
    ("path", "content"),
    [
        (DEVICES, "--device /dev/dri/renderD130"),
        (ISOLATION, "ROCR_VISIBLE_DEVICES=9"),
        (ISOLATION, "ROCR_VISIBLE_DEVICES=5".encode("utf-16")),
    ],
)
def test_a_file_that_contradicts_the_kernel_or_cannot_be_read_is_refused(tmp_path, path, content):
    with pytest.raises(Refusal, match="cannot tell which GPUs are ours"):
        minors(Host(tmp_path, "shuffled", allowed=["renderD133"]).put(path, content))
