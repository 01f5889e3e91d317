import pytest
from hypothesis import given
from hypothesis import strategies as st

from aicrun.errors import Refusal
from aicrun.gpus import masks
from aicrun.gpus.inventory import inventory
from tests.rig import topologies
from tests.unit.machines import Host, names


@pytest.mark.parametrize("topology", [*topologies.GENERATED, *topologies.captured()])
def test_gpus_come_in_kfd_order_and_can_be_ranked_by_pci_address(tmp_path, topology):
    machine = inventory(Host(tmp_path, topology))
    assert names(machine.gpus) == topologies.render_nodes(topology)
    assert names(machine.by_pci()) == topologies.render_nodes(topology, "pci")
    assert [gpu.ordinal for gpu in machine.gpus] == list(range(machine.total))


def test_a_partition_knows_its_card(tmp_path):
    machine = inventory(Host(tmp_path, "partitioned"))
    gpu = machine.by_node("/dev/dri/renderD139")
    assert machine.total == 63
    assert (gpu.pci, gpu.card_pci, gpu.card, gpu.partitioned, gpu.model) == (
        "0000:05:00.3",
        "0000:05:00.0",
        "/dev/dri/card12",
        True,
        "gfx942",
    )


def test_gpus_that_the_driver_hides_still_count_in_the_ordinals(tmp_path):
    machine = inventory(Host(tmp_path, "shuffled", allowed=["renderD130", "renderD135"]))
    assert [(gpu.name, gpu.ordinal) for gpu in machine.gpus] == [("renderD130", 2), ("renderD135", 7)]
    assert (machine.total, machine.by_pci()) == (8, None)


@pytest.mark.parametrize(
    ("topology", "allowed", "here", "whole_machine"),
    [
        ("shuffled", None, "GPU-00a1c0003a1c0003", "GPU-00a1c0003a1c0003"),
        ("no-ids", None, "1", "1"),
        ("no-ids", ["renderD130"], "0", "1"),
        ("partitioned", None, "2", "2"),
        # Alone it can be named by its card's id; among its hidden siblings it cannot.
        ("partitioned", ["renderD130"], "GPU-00a1c0001a1c0001", "2"),
    ],
)
def test_a_mask_counts_as_its_reader_will(tmp_path, topology, allowed, here, whole_machine):
    machine = inventory(Host(tmp_path, topology, allowed=allowed))
    gpus = [machine.by_node("/dev/dri/renderD130")]
    assert masks.select(gpus, machine) == {masks.ROCR: here, masks.HIP: "0"}
    assert masks.select(gpus, machine, whole_machine=True)[masks.ROCR] == whole_machine


def test_no_gpu_is_never_an_empty_string(tmp_path):
    assert masks.select([], inventory(Host(tmp_path, "shuffled"))) == {masks.ROCR: "-1", masks.HIP: "-1"}


@given(
    st.text()
    | st.lists(
        st.tuples(
            st.sampled_from(["simd_count", "drm_render_minor", "location_id", "unique_id"]),
            st.integers() | st.text(max_size=3),
        )
    ).map(lambda pairs: "".join(f"{k} {v}\n" for k, v in pairs))
)
def test_any_kfd_file_gives_gpus_or_a_refusal(tmp_path, content):
    host = Host(tmp_path).put("/sys/class/kfd/kfd/topology/nodes/0/properties", content.encode(errors="replace"))
    try:
        assert inventory(host).total <= 1
    except Refusal as refusal:
        assert "nodes/0/properties" in str(refusal)
