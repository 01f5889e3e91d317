import pytest

from aicrun.node import torchrun

RANK = {"MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "20001", "NNODES": "4", "NODE_RANK": "1", "GPUS_PER_NODE": "8"}


@pytest.mark.parametrize(
    ("text", "nnodes"),
    [
        ("torchrun train.py", "4"),
        ("torchrun --nproc-per-node 2 -m train", "4"),
        ("torchrun --nnodes 16 train.py", "4"),
        ("torchrun --nnodes=1:4 train.py", "4"),
        ('torchrun --nnodes "$NNODES" --rdzv-endpoint $MASTER_ADDR train.py', "4"),
        ("echo $((PET_NNODES * 8))", "4"),
        ("torchrun --standalone train.py", None),
        ("command -v torchrun && /opt/venv/bin/torchrun --nproc_per_node=2 --nnodes=1 -m pytest | tee log", None),
        ("python -m torch.distributed.run --nnodes 1:1 train.py", None),
        ("torchrun --rdzv_backend=c10d --rdzv_endpoint=localhost:0 train.py", None),
        ("torchrun --master-addr 127.0.0.1 train.py", None),
        ('subprocess.run(["torchrun", "--nnodes", "1", "train.py"])', None),
        ("from torch.distributed.run import main\ntorchrun --standalone train.py", None),
        ("torchrun --standalone test.py; torchrun train.py", "1:4"),
        ("torchrun train.py --standalone", "1:4"),
        ("FLAGS=--standalone\ntorchrun $FLAGS train.py", "1:4"),
        ("pytest tests", "1:4"),
    ],
)
def test_torchrun_spans_the_nodes_unless_its_flags_keep_it_on_one(text, nnodes):
    found = torchrun.for_text(text, RANK, names_work=True)
    assert found.get("PET_NNODES") == nnodes and bool(found) == bool(nnodes)


def test_a_call_is_read_in_its_script_without_comments(tmp_path):
    (tmp_path / "run.sh").write_text("# was: torchrun train.py\ntorchrun \\\n  --standalone train.py\n")
    assert torchrun.variables(["bash", "run.sh"], RANK, names_work=True) == {}


def test_what_the_workers_script_says_about_torchrun_does_not_count(tmp_path):
    (tmp_path / "train.py").write_text("print('Start me with torchrun train.py')\n")
    assert torchrun.variables(["torchrun", "--nnodes=1", "train.py"], RANK, names_work=True) == {}


def test_a_line_for_a_shell_is_followed_into_its_scripts(tmp_path):
    (tmp_path / "train.sh").write_text("torchrun train.py\n")
    command = ["bash", "-lc", "torchrun --standalone test.py && sh train.sh"]
    assert torchrun.variables(command, RANK, names_work=True)["PET_NNODES"] == "1:4"


def test_on_one_node_no_flag_contradicts_a_process_for_each_gpu():
    found = torchrun.for_text("torchrun --standalone train.py", RANK | {"NNODES": "1"}, names_work=True)
    assert (found["PET_NNODES"], found["PET_NPROC_PER_NODE"]) == ("1", "8")


@pytest.mark.parametrize(("number", "conf"), [("0", "is_host=1"), ("1", "is_host=0")])
def test_without_names_torchrun_is_told_which_node_is_the_endpoint(number, conf):
    text, rank = 'torchrun --rdzv-endpoint="${MASTER_ADDR}:29400" train.py', RANK | {"NODE_RANK": number}
    assert torchrun.for_text(text, rank, names_work=False)["PET_RDZV_CONF"] == conf
    assert "PET_RDZV_CONF" not in torchrun.for_text(text, rank, names_work=True)
