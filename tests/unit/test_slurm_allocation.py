"""Which GPUs a process has under Slurm. Unlike the test cluster, the driver here hides those that a cgroup denies."""

import pytest

from aicrun.errors import AicrunError, Refusal
from aicrun.probe import Probe
from aicrun.schedulers import detect
from aicrun.schedulers.slurm import place, site
from aicrun.settings import Settings
from tests.rig import topologies
from tests.unit import test_nvidia
from tests.unit.machines import Host, names, shared_cases

LISTED = "Name=gpu File=/dev/dri/renderD[128-135]"


def allocate(
    tmp_path, conf=LISTED, gres="gpu:2(IDX:3-4)", step="batch", allowed=None, nodes="node1", topology="shuffled", **env
):
    job = f"JobId=9 JobName=x\n   UserId=ci(4242)\n   JobState=RUNNING Reason=None\n   NodeList={nodes}\n     Nodes={nodes} CPU_IDs=0 Mem=0 GRES={gres}\n"
    commands = {
        "scontrol -d show job 9": job,
        "scontrol show node": "NodeName=gpu-a NodeHostName=node1 Gres=gpu:8",
        "scontrol show step": "",
    }
    host = Host(tmp_path, topology, allowed=allowed, env={"SLURM_JOB_ID": "9", **env}, commands=commands)
    host.put("/etc/slurm/slurm.conf", "ClusterName=c").put("/etc/slurm/gres.conf", conf)
    host.put(
        "/proc/self/cgroup", f"0::/system.slice/slurmstepd.scope/job_9/step_{step}/user/task_0\n" if step else "0::/\n"
    )
    return [int(name[7:]) for name in names(detect.allocation_of(*detect.survey(Settings(), host)).gpus)]


def nodes(*minors):
    return [f"renderD{minor}" for minor in minors]


@pytest.mark.parametrize("confined", [True, False])
@pytest.mark.parametrize("topology", [*topologies.GENERATED, *topologies.captured()])
def test_a_job_gets_the_gpus_of_its_idx_in_rocrs_order(tmp_path, topology, confined):
    by_idx = topologies.render_nodes(topology, "pci")
    conf = "\n".join(f"Name=gpu File=/dev/dri/{name}" for name in by_idx)
    found = allocate(tmp_path, conf, "gpu:3(IDX:1-3)", allowed=by_idx[1:4] if confined else None, topology=topology)
    assert nodes(*found) == [name for name in topologies.render_nodes(topology) if name in by_idx[1:4]]


@pytest.mark.parametrize("confined", [True, False])
@pytest.mark.parametrize(
    ("conf", "expected"),
    [
        ("AutoDetect=rsmi", [128, 134]),
        ("Name=gpu File=/dev/dri/renderD[133,128,135,130,129]", [129, 130]),
        (LISTED, [131, 132]),
    ],
)
def test_gres_conf_sets_the_order(tmp_path, conf, expected, confined):
    assert allocate(tmp_path, conf, allowed=nodes(*expected) if confined else None) == expected


@pytest.mark.parametrize(
    ("job", "shown", "complaint"),
    [
        ("", "", "this process is in no job"),
        ("9", "Invalid job id specified", "job 9 is unknown to Slurm"),
        ("9", "JobId=9 JobName=x\n   UserId=ci(1)\n   JobState=COMPLETED\n", "job 9 is COMPLETED"),
        ("9", "JobId=9 JobName=x\n   UserId=other(2)\n   JobState=RUNNING\n", "belongs to other"),
        (
            "9",
            "JobId=9 JobName=x\n   UserId=ci(1)\n   JobState=RUNNING\n   NodeList=node2\n",
            "runs on node2, and this is node1",
        ),
    ],
)
def test_outside_a_job_on_this_host_it_refuses(tmp_path, job, shown, complaint):
    commands = {"scontrol -d show job 9": shown, "scontrol show node": "NodeHostName=node2"}
    host = Host(tmp_path, "shuffled", env={"SLURM_JOB_ID": job}, commands=commands).put("/etc/slurm/slurm.conf", "")
    with pytest.raises(Refusal, match=complaint):
        detect.allocation_of(*detect.survey(Settings(), host))


def test_with_listed_files_the_hidden_gpus_do_not_matter(tmp_path):
    assert allocate(tmp_path, allowed=nodes(131, 132)) == [131, 132]


def test_with_autodetect_the_kernel_decides_if_the_count_agrees(tmp_path):
    assert allocate(tmp_path, "AutoDetect=rsmi", allowed=nodes(128, 134)) == [128, 134]
    with pytest.raises(Refusal, match="the driver hides some"):
        allocate(tmp_path, "AutoDetect=rsmi", allowed=nodes(128, 134, 135))


def test_a_gres_conf_without_a_gpu_line_leaves_it_to_the_kernel(tmp_path):
    assert allocate(tmp_path, "Name=nic File=/dev/nic0", allowed=nodes(128, 134)) == [128, 134]
    with pytest.raises(Refusal, match="names no GPU"):
        allocate(tmp_path, "Name=nic File=/dev/nic0")


def test_autodetect_full_on_amd_is_pci_order_unless_the_file_lines_give_another(tmp_path):
    assert allocate(tmp_path, "AutoDetect=full") == [128, 134]
    with pytest.raises(Refusal, match="depends on how Slurm was built"):
        allocate(tmp_path, f"AutoDetect=full\n{LISTED}")


@pytest.mark.parametrize("plugin", ["nvml", "nvidia"])
def test_autodetect_for_another_vendor_leaves_the_order_to_the_file_lines(tmp_path, plugin):
    assert allocate(tmp_path, f"AutoDetect={plugin}\n{LISTED}") == [131, 132]
    with pytest.raises(Refusal, match="depends on how Slurm was built"):
        allocate(tmp_path, f"AutoDetect={plugin}\nName=gpu File=/dev/dri/renderD[135,128-134]")


def on_nvidia(tmp_path, conf, index, allowed=None):
    """The minors are 2, 0 and 1 in PCI order."""
    job = f"JobId=9 JobName=x\n   UserId=ci(1)\n   JobState=RUNNING\n   NodeList=node1\n     Nodes=node1 CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:{index})\n"
    commands = {"scontrol -d": job, "scontrol show node": "Gres=gpu:3"}
    host = test_nvidia.machine(tmp_path, allowed=allowed, env={"SLURM_JOB_ID": "9"}, commands=commands)
    host.put("/etc/slurm/slurm.conf", "ClusterName=c").put("/etc/slurm/gres.conf", conf)
    return names(detect.allocation_of(*detect.survey(Settings(), host)).gpus)


@pytest.mark.parametrize("files", ["", "Name=gpu File=/dev/nvidia[2,1,0]"])
def test_autodetect_nvidia_is_the_order_of_the_minors(tmp_path, files):
    assert on_nvidia(tmp_path, f"AutoDetect=nvidia\n{files}", 0) == ["nvidia0"]


def test_autodetect_full_on_nvidia_has_two_possible_orders_so_the_kernel_decides(tmp_path):
    for minor in ("nvidia0", "nvidia2"):
        assert on_nvidia(tmp_path, "AutoDetect=full", 0, allowed=[minor]) == [minor]
    with pytest.raises(Refusal, match="depends on how Slurm was built"):
        on_nvidia(tmp_path, "AutoDetect=full", 0)


def test_a_bound_task_is_judged_by_the_kernel_and_not_by_its_wrong_variable(tmp_path):
    assert allocate(tmp_path, step="0", allowed=nodes(132), SLURM_STEP_GPUS="3") == [132]


def test_shards_need_the_kernels_word(tmp_path):
    assert allocate(tmp_path, gres="shard:2(0/4,2/4)", allowed=nodes(129), SLURM_JOB_GPUS="1") == [129]
    with pytest.raises(Refusal):
        allocate(tmp_path, gres="shard:2(0/4,2/4)", SLURM_JOB_GPUS="1")


def test_without_a_cgroup_a_step_id_counts_only_if_the_controller_knows_it(tmp_path):
    assert allocate(tmp_path, step="", SLURM_STEP_ID="0", SLURM_STEP_GPUS="0") == [131, 132]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_extern/user/task_special", ("sEKNKTV3WPV500", "extern")),
        ("/system.slice/n1_slurmstepd.scope/sEKNKTV3WPV500/step_3/user/task_0", ("sEKNKTV3WPV500", "3")),
        ("/system.slice/slurmstepd.scope/job_9/step_batch/user/task_0", ("9", "batch")),
        ("/slurm_n1/uid_5/job_9/step_4294967292", ("9", "extern")),
        ("/system.slice/slurmstepd.scope/system", None),
        ("/system.slice/slurmstepd.scope/sEKNKTV3WPV500X", None),
    ],
)
def test_cgroup_paths(tmp_path, path, expected):
    assert place.from_cgroup(Host(tmp_path).put("/proc/self/cgroup", f"0::{path}\n")) == expected


def test_a_node_may_have_another_name_than_its_host(tmp_path):
    assert allocate(tmp_path, step="", nodes="gpu-a") == [131, 132]


@pytest.mark.parametrize(
    ("case", "complaint"),
    [
        ({"SLURM_JOB_GPUS": "0,1"}, "disagrees with its controller"),
        ({"step": "0", "SLURM_STEP_GPUS": "0"}, "outside the job"),
        ({"step": "0"}, "have been cleared"),
        ({"gres": "gpu:1(IDX:8)"}, "holds IDX 8"),
        ({"allowed": nodes(128, 129)}, "the kernel denies"),
        ({"conf": "", "allowed": nodes(128)}, "does not confirm how many"),
        ({"conf": "Name=gpu File=/dev/vfio/[1-8]"}, "none of this machine's"),
    ],
)
def test_a_conflict_is_a_refusal_that_shows_the_evidence(tmp_path, case, complaint):
    with pytest.raises(Refusal, match=complaint) as refusal:
        allocate(tmp_path, **case)
    assert "controller: job 9 has GRES=" in str(refusal.value)


@pytest.mark.parametrize(
    "sample",
    [s for s in shared_cases("slurm-samples.json", "samples") if s["kind"] == "job_env"],
    ids=lambda s: s["id"],
)
def test_real_environments(tmp_path, sample):
    env = dict(line.split("=") for line in sample["text"].splitlines() if "GPU" in line or "VISIBLE" in line)
    held = sample["expected"].get("job_idx", sample["expected"]["idx"])
    step = "0" if "SLURM_STEP_GPUS" in env else "batch"
    found = allocate(tmp_path, gres=f"gpu:{len(held)}(IDX:{','.join(map(str, held))})", step=step, **env)
    assert found == [128 + index for index in sample["expected"]["idx"]]


def test_a_pyslurm_that_exits_on_import_is_explained(tmp_path, monkeypatch):
    (tmp_path / "pyslurm.py").write_text("import os; os.write(2, b'fatal: Incompatible plugin version'); os._exit(1)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(AicrunError, match=r"(?s)does not load.*Incompatible plugin version.*matches Slurm's"):
        detect.named("pyslurm", Settings()).lookup("1")


def test_slurm_conf_tells_what_a_private_node_table_would(tmp_path, monkeypatch):
    (tmp_path / "slurm.conf").write_text("NodeName=DEFAULT Gres=gpu:4\nInclude nodes.conf\nPartitionName=p Nodes=d")
    (tmp_path / "nodes.conf").write_text("NodeName=a[1-2] NodeHostname=h[8-9]\nNodeName=b,c Gres=gpu:new:2")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    assert site.node(Probe(), "a2", "") == {"NodeHostName": "h9", "Gres": "gpu:4"}
    assert site.node(Probe(), "c", "") == {"NodeHostName": "c", "Gres": "gpu:new:2"}
    assert site.node(Probe(), "d", "") == {}


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"SLURM_JOB_ID": "8", "SLURM_JOB_GPUS": "1"},
        {"SLURM_JOB_ID": "9", "SLURM_JOB_GPUS": "1", "SLURM_SHARDS_ON_NODE": "2"},
    ],
    ids=["unreadable", "another job's", "shards"],
)
def test_without_the_idx_or_the_kernel_a_variable_is_not_enough(tmp_path, variables):
    job = "JobId=9 JobName=x\n   UserId=ci(4242)\n   JobState=RUNNING\n   NodeList=node1\n"
    host = Host(tmp_path, "shuffled", env={"SLURM_JOB_GPUS": "1"}, commands={"scontrol -d": job})
    host.put("/etc/slurm/slurm.conf", "ClusterName=c").put("/etc/slurm/gres.conf", LISTED)
    host.put("/proc/self/cgroup", "0::/system.slice/slurmstepd.scope/job_9/step_batch/user/task_0\n")
    host.facts["variables from slurmstepd"] = variables
    with pytest.raises(Refusal, match="its IDX is not shown"):
        detect.allocation_of(*detect.survey(Settings(), host))
