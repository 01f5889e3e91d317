"""--per-node: the ranks get an address that works, or none of them starts. Here each node has a network of its own."""

import pytest

from tests.differential.images.ways import HERE, PREFIXES
from tests.variants import thorough_except

pytestmark = pytest.mark.cluster(constrain="no", networked="yes")
needs_torch = pytest.mark.skipif(not PREFIXES["torch"].exists(), reason="PyTorch is not installed")

SUBMIT = "aicrun submit -N2 --gpus-per-node 1 --timeout 2m --per-node"
NODE1, NODE2 = "198.51.100.11 node1", "198.51.100.12 node2"
# What node1 and node2 have in /etc/hosts, then MASTER_ADDR, and the interface that gloo has to be told.
NAMES = {
    "working": (f"{NODE1}\n{NODE2}", f"{NODE1}\n{NODE2}", "node1", ""),
    "none": ("", "", "198.51.100.11", "rig1"),
    "only-its-own": (NODE1, NODE2, "198.51.100.11", "rig1"),
    "debians": (f"127.0.1.1 node1\n{NODE2}", f"127.0.1.1 node2\n{NODE1}", "198.51.100.11", "rig1"),
    "loopback-everywhere": ("127.0.1.1 node1", "127.0.1.1 node1", "198.51.100.11", "rig1"),
    "on-the-other-link": ("127.0.1.1 node1", "203.0.113.11 node1", "203.0.113.11", "rig2"),
    "on-an-unconnected-link": ("192.0.2.1 node1", f"192.0.2.1 node1\n{NODE2}", "198.51.100.11", "rig1"),
}
# It binds the port without SO_REUSEADDR, which fails if a trial connection has left anything there.
MEET = """
import os, socket, time
address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
link = socket.socket()
if os.environ["NODE_RANK"] == "0":
    link.bind(("", port))
    link.listen()
    link.accept()
else:
    while link.connect_ex((address, port)):
        time.sleep(0.05)
print(address, os.environ.get("GLOO_SOCKET_IFNAME", ""))
"""


def set_names(cluster, names):
    for node, lines in zip(("node1", "node2"), NAMES[names], strict=False):
        cluster.change(cluster.dir / f"hosts-{node}", f"127.0.0.1 localhost\n{lines}")
    cluster.change("/etc/hosts", f"127.0.0.1 localhost\n{NAMES[names][0]}")  # Docker copies this one


@pytest.mark.parametrize("names", thorough_except(NAMES, "debians"))
def test_the_ranks_meet_whatever_their_names_mean(cluster, names):
    set_names(cluster, names)
    cluster.write("meet.py", MEET)
    cluster.keep_state_on_nfs()
    cluster.warm_up()
    expected = " ".join(NAMES[names][2:])
    assert sorted(cluster.sh(f"{SUBMIT} -- python3 meet.py").splitlines()) == [f"node{n}: {expected}" for n in (1, 2)]
    cluster.assert_nothing_left()


def cut_off(cluster, rule):
    """Keep node2 from the ports that aicrun reserves, and leave Slurm's open."""
    cluster.sh(f"ip -n node2 rule add priority 9 {rule} ipproto tcp dport 20000-28999 prohibit", "root")
    cluster.afterwards("ip -n node2 rule del priority 9")


def test_no_command_starts_if_a_rank_cannot_connect(cluster):
    cut_off(cluster, "")
    done = cluster.run(f"{SUBMIT} -- touch ran")
    assert done.returncode == 75 and "rank 1 on node2: rank 0 on node1 cannot be reached" in done.stderr, done.stderr
    assert "198.51.100.11: Permission denied" in done.stderr and not cluster.path("ran").exists()
    cluster.assert_nothing_left()


@pytest.mark.thorough
def test_another_interface_serves_where_the_first_is_closed(cluster):
    cut_off(cluster, "to 198.51.100.11")
    cluster.write("meet.py", MEET)
    assert cluster.sh(f"{SUBMIT} -- python3 meet.py").count(": 203.0.113.11 rig2\n") == 2


@pytest.mark.thorough
def test_the_users_interface_for_gloo_stays(cluster):
    set_names(cluster, "none")
    assert cluster.sh(f"GLOO_SOCKET_IFNAME=rig2 {SUBMIT} -- sh -c 'echo $GLOO_SOCKET_IFNAME'").count(": rig2\n") == 2


@pytest.mark.thorough
def test_a_single_rank_reaches_itself_in_a_network_of_the_engines(cluster):
    meet = "nc -l -p $MASTER_PORT -e echo met & until nc $MASTER_ADDR $MASTER_PORT </dev/null; do sleep 0.1; done"
    assert "node1: met\n" in cluster.sh(f"{SUBMIT} -N1 --in-image rig/busybox -- sh -c '{meet}; wait'")


IN_IMAGE = " ".join(["--in-image rig/busybox", *(f"--mount {one}:ro" for one in (PREFIXES["torch"], "/lib", "/lib64"))])


@pytest.mark.thorough
@needs_torch
@pytest.mark.parametrize(
    ("names", "flags", "options", "workers"),
    [
        ("none", "", "", 2),
        ("none", IN_IMAGE, "", 2),
        ("none", "", "--standalone", 1),
        ("none", "", "--rdzv-backend c10d --rdzv-endpoint $MASTER_ADDR:$MASTER_PORT", 2),
        ("debians", "", "", 2),
        ("debians", "", "--rdzv-backend c10d --rdzv-endpoint $MASTER_ADDR:$MASTER_PORT", 2),
    ],
    ids=["none", "none-in-image", "none-standalone", "none-c10d", "debians", "debians-c10d"],
)
def test_torchrun_needs_no_names(cluster, names, flags, options, workers):
    set_names(cluster, names)
    cluster.write("train.py", (HERE / "work/train.py").read_text())
    cluster.sh(f"{SUBMIT} {flags} -- sh -c '{PREFIXES['torch']}/bin/torchrun {options} train.py'")
    assert [cluster.read(f"worker-{node}-0") for node in (0, 1)] == [f"one of {workers}"] * 2
