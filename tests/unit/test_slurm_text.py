"""The parsers of Slurm's text: host lists, GRES, gres.conf, job records and #SBATCH lines."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aicrun.errors import AicrunError, Refusal
from aicrun.gpus.inventory import inventory
from aicrun.runs import batch_script
from aicrun.schedulers import batch, clients, hostlist
from aicrun.schedulers.base import FINAL
from aicrun.schedulers.slurm import gres, site
from tests.unit.machines import Host, shared_cases

SAMPLES = shared_cases("slurm-samples.json", "samples")
noise = st.lists(
    st.sampled_from(
        [
            *'[],-():=\\#\n "0159²',
            "gpu",
            "IDX",
            "node",
            "File",
            "Name",
            "NodeName",
            "Include ",
            "JobId=",
            "   JobState=",
            "#SBATCH ",
            "--",
            "999999999",
        ]
    )
).map("".join)


def files_by_idx(host, text, node="node1", node_gres=""):
    host.put("/etc/slurm/slurm.conf", "").put("/etc/slurm/gres.conf", text)
    return [device.files[-1] for device in gres.devices(host, inventory(host), node, "alpha", lambda: node_gres)]


def test_host_lists():
    assert hostlist.expand("gpu[08-10,3],login r[1-2]n[1,5]") == [
        "gpu08",
        "gpu09",
        "gpu10",
        "gpu3",
        "login",
        "r1n1",
        "r1n5",
        "r2n1",
        "r2n5",
    ]


@given(st.sets(st.integers(0, 300), min_size=1))
def test_any_set_of_indices_survives_being_written_as_ranges(numbers):
    starts, ends = (
        sorted(n for n in numbers if n - 1 not in numbers),
        sorted(n for n in numbers if n + 1 not in numbers),
    )
    ranges = ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))
    assert gres.held(f"nic:1(IDX:999),gpu:4090:{len(numbers)}(IDX:{ranges}),gpumem:5") == sorted(numbers)
    assert hostlist.expand(f"n[{ranges}]") == [f"n{number}" for number in sorted(numbers)]


@pytest.mark.parametrize("text", ["node[1-999999999]", "a[1-999]b[1-999]", "node[5-1]", "node[1", "node[x]"])
def test_absurd_host_lists_are_refused(text):
    with pytest.raises(Refusal):
        hostlist.expand(text)


def test_gpus_that_slurm_only_counts_cannot_be_mapped():
    with pytest.raises(Refusal, match="no File="):
        gres.held("gpu(CNT:2)")


def test_gres_conf_in_all_its_forms(tmp_path):
    host = Host(tmp_path).put("/etc/slurm/alpha/more.conf", "name=GPU file=/dev/b\n")
    text = (
        "NodeName=node[1-2] Name=gpu File=/dev/d[3,1] # lines for a node come last\r\n"
        "NodeName=node3 Name=gpu File=/dev/never\n"
        "Name=gpu \\\n  MultipleFiles=/dev/card1,/dev/a\n"
        "Name=nic File=/dev/nic0\n"
        "include %c/*.conf\n"
    )
    assert files_by_idx(host, text) == ["/dev/a", "/dev/b", "/dev/d3", "/dev/d1"]


def test_types_follow_the_nodes_gres_line_and_are_cut_to_its_counts(tmp_path):
    text = "Name=gpu Type=old File=/dev/o[0-2]\nName=gpu Type=NEW File=/dev/n[0-1]"
    assert files_by_idx(Host(tmp_path), text, node_gres="gpu:new:1(S:0,1),gpu:old:3") == [
        "/dev/n0",
        "/dev/o0",
        "/dev/o1",
        "/dev/o2",
    ]


def test_autodetect_is_pci_order_and_refuses_a_count_that_it_cannot_explain(tmp_path):
    host = Host(tmp_path, "shuffled")
    assert files_by_idx(host, "AutoDetect=rsmi", node_gres="gpu:8")[:3] == [
        f"/dev/dri/renderD{n}" for n in (130, 131, 129)
    ]
    with pytest.raises(gres.Unmappable, match="finds 8 GPUs"):
        files_by_idx(host, "AutoDetect=rsmi", node_gres="gpu:7")


def test_a_configless_node_has_its_files_under_run(tmp_path):
    assert site.slurm_conf(Host(tmp_path).put("/run/slurm/conf/slurm.conf", "")) == "/run/slurm/conf/slurm.conf"


def test_an_include_loop_is_refused(tmp_path):
    with pytest.raises(Refusal, match="include itself"):
        files_by_idx(Host(tmp_path), "Include gres.conf")


def test_free_text_cannot_forge_a_jobs_fields():
    [job] = clients.parse_jobs(
        "JobId=7 JobName=x JobState=COMPLETED Nodes=n CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:0)\n"
        "   Comment=a UserId=root ExitCode=0:0\n   UserId=ci(5) GroupId=ci(5)\n"
        "   JobState=FAILED Reason=NonZeroExitCode Dependency=(null)\n   BatchFlag=1 ExitCode=3:0\n"
        "   Command=run Nodes=n CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:1)\n",
        FINAL,
    )
    assert (job.state, job.reason, job.user, job.exit_code, job.layout) == ("FAILED", "NonZeroExitCode", "ci", 3, ())


@pytest.mark.parametrize(
    ("line", "memory"),
    [
        ("MinCPUsNode=1 MinMemoryNode=200M MinTmpDiskNode=0", (200, 0, 0)),
        ("MinMemoryNode=1.50T", (1536 << 10, 0, 0)),
        ("MinMemoryCPU=2G", (0, 2048, 0)),
        ("MinMemoryNode=0\n   WorkDir=/w\n   MemPerTres=gres:gpu:100", (0, 0, 100)),
        ("MemPerTres=gres/gpu:100", (0, 0, 100)),
        ("MinMemoryNode=0\n   Comment=a MinMemoryNode=5M", (0, 0, 0)),
    ],
)
def test_a_jobs_request_for_memory(line, memory):
    [job] = clients.parse_jobs(f"JobId=7 JobName=x\n   UserId=ci(5)\n   JobState=RUNNING\n   {line}\n", FINAL)
    assert job.memory == memory


@pytest.mark.parametrize(
    ("script", "launches"),
    [
        *((text, True) for text in ("srun a", "a&&mpirun b", "x=1 /opt/bin/mpiexec.hydra", "echo a#b '#'; srun\r")),
        *((text, True) for text in ("echo 'a\nsrun b'", 'echo "a\\"" srun', "a # it's\n\tsrun")),
        *((text, False) for text in ("# srun", "a;# b; srun", "echo ' srun' \" srun\"", "a=$(srun b)", "./srun")),
        *((text, False) for text in ("$LAUNCHER a", "sruns", '"$A"srun', "echo it's; srun", 'run(["srun"])')),
    ],
)
def test_a_launcher_is_found_where_spur_finds_one(script, launches):
    assert batch_script.has_launcher(f"#!/bin/sh\n{script}\n") == launches


def test_directives_end_at_the_first_command_and_can_lose_an_option():
    lines, found = batch.header(
        "#!/bin/sh\n#SBATCH -WN2 --gpus-per-n 'a:1'\n\n# text\n#SBATCH hetjob\ntrue\n#SBATCH -t5", ["wait"]
    )
    assert [option[:2] for option in found] == [("nodes", "2"), ("gpus-per-node", "a:1")]
    assert lines == ["#SBATCH --nodes=2 --gpus-per-node=a:1", "", "# text", "#SBATCH hetjob"]


@given(noise | st.text())
def test_no_text_crashes_a_parser(tmp_path, text):
    parsers = [
        hostlist.expand,
        hostlist.indices,
        gres.held,
        gres.configured,
        batch.header,
        lambda t: clients.parse_jobs(t, FINAL),
    ]
    for parse in (*parsers, lambda t: files_by_idx(Host(tmp_path), t.encode(errors="replace"))):
        with contextlib.suppress(AicrunError):
            assert parse(text) is not None


@pytest.mark.parametrize("sample", [s for s in SAMPLES if s["kind"] != "job_env"], ids=lambda sample: sample["id"])
def test_real_samples(tmp_path, sample):
    for node, expected in sample["expected"].items():
        if sample["kind"] == "gres_conf" and isinstance(expected, str):
            lines = site.lines(Host(tmp_path).put("/gres.conf", sample["text"]), "/gres.conf")
            assert f"autodetect:{gres.node_config(lines, node).autodetect}" == expected
        elif sample["kind"] == "gres_conf":
            assert files_by_idx(Host(tmp_path), sample["text"], node, sample.get("node_gres", "")) == expected
        elif node == "*":
            assert gres.held(sample["text"].rpartition("=")[2]) == expected
        else:
            [items] = [items for nodes, items in clients.parse_layout(sample["text"]) if node in hostlist.expand(nodes)]
            assert gres.held(items) == expected


def test_an_overview_has_only_the_rows_that_speak_for_their_job():
    rows = ["7|7|PENDING|100||Priority", "9|8_1|RUNNING|101|n[1-2]|None", "10|10+0|RUNNING|102|n1|None"]
    rows += ["11|11|REVOKED|103||None", "a wrapper's greeting", "12|12|FAILED|104|n1|a|b"]
    found = clients.parse_overview("\n".join(rows), "ci", {"FAILED", "REVOKED"})
    assert [(one.id, one.array, one.final, one.submitted, one.nodes, one.reason) for one in found] == [
        ("7", "", False, "100", "", "Priority"),
        ("9", "8", False, "101", "n[1-2]", ""),
        ("12", "", True, "104", "n1", "a|b"),
    ]
