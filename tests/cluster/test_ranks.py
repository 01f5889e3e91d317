"""--per-node: all or none, and one verdict that names the rank at fault."""

import os
import re
from pathlib import Path

import pytest

from tests.rig.cluster import STUBBORN, TOOLS, seen
from tests.variants import thorough
from tests.waiting import until

TORCH = Path(f"{TOOLS}-torch")
SUBMIT = "aicrun submit -N2 --gpus-per-node 2 --grace 1 --per-node"
SITES = ["slurm"]
if spur := os.environ.get("AICRUN_TEST_SPUR"):
    SITES.append(pytest.param("spur", marks=pytest.mark.cluster(spur=spur)))
on_both = pytest.mark.parametrize("site", SITES)
TRAIN = """
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
print(f"sum {total.item()} of {dist.get_world_size()}\\n", end="", flush=True)
while sys.argv[1:]:
    dist.all_reduce(total)
    if dist.get_rank() == 3:
        os.kill(os.getpid(), 9)
dist.destroy_process_group()
"""


def by_node(output):
    found = {}
    for node, _, line in (line.partition(": ") for line in output.splitlines()):
        found[node] = found.get(node, "") + f"{line}\n"
    return found


def failures(cluster):
    return {node["node"]: node["failures"] for node in cluster.json("aicrun nodes --json")["nodes"] if node["failures"]}


@on_both
def test_each_node_runs_it_once_and_their_containers_reach_each_other(cluster, site):
    cluster.neighbour()
    cluster.write(
        "work",
        """
        #!/bin/sh
        printf 'rank %s' $NODE_RANK; hsa-agents >agents$NODE_RANK; echo " of $NNODES with $GPUS_PER_NODE$RANK"
        cat agents$NODE_RANK
        if [ $NODE_RANK = 0 ]; then nc -l -p $MASTER_PORT -e head -1 >/dev/null; printf unfinished
        else until echo hello | nc $MASTER_ADDR $MASTER_PORT 2>/dev/null; do sleep 0.1; done; fi
        """,
    )
    output = by_node(cluster.sh(f"{SUBMIT} --in-image rig/rocm -- ./work"))
    first, second = sorted(output.values())  # SPUR numbers the nodes in any order
    assert first.startswith("rank 0 of 2 with 2\n") and first.endswith("\nunfinished\n")
    assert second.startswith("rank 1 of 2 with 2\n") and second.endswith("\nhello\n")
    assert (seen(output["node1"]), seen(output["node2"])) == (cluster.gpus(3, 2), cluster.gpus(0, 2))
    cluster.assert_nothing_left()


@on_both
@pytest.mark.also_on_nfs
def test_the_rank_that_fails_ends_the_rest_and_is_named_though_its_victim_exits_first(cluster, site):
    cluster.write(
        "work",
        """
        #!/bin/sh
        if [ $NODE_RANK = 0 ]; then echo RuntimeError: Connection reset by peer; touch lost; exit 1; fi
        until [ -e lost ]; do sleep 0.05; done; echo HIP out of memory; exit 3
        """,
    )
    done = cluster.run(f"{SUBMIT} -- ./work")
    [node] = re.findall("(?m)^(.*): HIP out of memory", done.stdout)
    assert done.returncode == 3 and f"rank 1 on {node}: the command exited 3" in done.stderr, done.stderr
    assert "ran out of GPU memory" in done.stderr and failures(cluster) == {node: 1}
    cluster.assert_nothing_left()


@pytest.mark.thorough
@on_both
@pytest.mark.parametrize("victim", ["command", "exec"])
def test_a_rank_that_is_killed_is_named_and_leaves_nothing(cluster, site, victim):
    cluster.write("work", f"#!/bin/sh\ndocker run rig/busybox {STUBBORN}; true")
    run = cluster.spawn(f"exec {SUBMIT} -- ./work")
    until(lambda: run.stdout.count("started") == 2, explain=lambda: run.stdout + run.stderr)
    pattern = r"^/bin/sh \S*work" if victim == "command" else " _job "
    on_node2 = "grep -qzxE '(SLURMD_NODENAME|SPUR_TARGET_NODE)=node2' /proc/{}/environ"
    cluster.kill(
        "KILL", *(pid for pid in cluster.processes(pattern) if not cluster.run(on_node2.format(pid), "root").returncode)
    )
    assert run.wait() == 137 and re.search("rank . on node2: ", run.stderr), run.stderr
    cluster.assert_nothing_left(orphaned=victim == "exec")


@on_both
def test_no_rank_starts_while_a_nodes_gpu_is_broken(cluster, site):
    cluster.neighbour()  # so that the two nodes, which share one /sys, give the job different GPUs
    cluster.change(f"/sys/class/drm/{cluster.gpus(0, 1)[0]}/device/ras/umc_err_count", "ue: 2\nce: 0")
    done = cluster.run(f"{SUBMIT} -- touch ran")
    assert done.returncode == 75 and re.search("rank . on node2: ", done.stderr) and "ECC" in done.stderr, done.stderr
    assert not cluster.path("ran").exists() and failures(cluster) == {"node2": 1}
    cluster.assert_nothing_left()


@pytest.mark.thorough
def test_a_gpu_that_breaks_under_a_hanging_rank_outweighs_the_time_out_on_the_other(cluster):
    cluster.neighbour()
    timing_out = "until [ -e go ]; do sleep 0.05; done; echo Watchdog caught collective operation timeout; exit 1"
    run = cluster.spawn(f"exec {SUBMIT} -- sh -c 'echo started; [ $NODE_RANK = 0 ] || sleep 300; {timing_out}'")
    until(lambda: run.stdout.count("started") == 2)
    cluster.change(f"/sys/class/drm/{cluster.gpus(0, 1)[0]}/device/ras/umc_err_count", "ue: 2\nce: 0")
    cluster.write("go", "")
    assert run.wait() == 75 and "rank 1 on node2: " in run.stderr and failures(cluster) == {"node2": 1}, run.stderr


@pytest.mark.parametrize(
    ("options", "total"),
    [
        ("--gpus 16", 16),
        thorough("--gpus-per-task 1 --ntasks 4", 4),
        thorough("--exclusive", 16),
        thorough("--gpus 4", 4),
    ],
)
def test_the_ranks_have_all_of_the_jobs_gpus_however_they_were_asked_for(cluster, options, total):
    output = cluster.sh(f"aicrun submit -N2 {options} --per-node --in-image rig/rocm -- hsa-agents")
    assert len(seen(output.replace(": ", "\n"))) == total and len(by_node(output)) == 2


def test_a_kept_failure_names_its_rank(cluster):
    done = cluster.run(f"{SUBMIT} --keep-on-failure 1m -- sh -c 'exit $((3 * NODE_RANK))'")
    assert done.returncode == 3 and "rank 1 on node2: " in done.stderr and "is kept" in done.stderr, done.stderr


@pytest.mark.thorough
def test_a_kept_rank_does_not_take_its_own_failure_for_a_reason_to_end_its_shells(cluster):
    slow_hint = cluster.wrap("docker", "[[ $* != *--network=none* ]] || sleep 1")
    flags = "--keep-on-failure 2m --in-image rig/busybox"
    run = cluster.spawn(f"{slow_hint} exec {SUBMIT} {flags} -- sh -c 'exit $((127 * NODE_RANK))'")
    assert run.wait() == 127
    assert cluster.sh(f"aicrun shell {run.key} -- sh -c 'sleep 6; echo $NODE_RANK'") == "1\n"
    cluster.sh(f"aicrun cleanup --run {run.key}")
    cluster.assert_nothing_left()


@pytest.mark.thorough
def test_a_bad_node_is_swapped(cluster):
    cluster.neighbour(node="node2")
    cluster.change(f"/sys/class/drm/{cluster.gpus(0, 1)[0]}/device/ras/umc_err_count", "ue: 2\nce: 0")
    prefer = cluster.wrap("sbatch", '[[ $* == *--exclude* ]] || set -- --nodelist=node1 "$@"')
    done = cluster.run(f"{prefer} aicrun submit --gpus 2 --per-node -- echo ran")
    assert (done.returncode, done.stdout) == (0, "node2: ran\n") and "trying another node" in done.stderr, done.stderr


@pytest.mark.thorough
def test_a_run_stalls_only_when_every_rank_is_silent_and_each_says_where_it_waited(cluster):
    talking = "[ $NODE_RANK = 1 ] || for n in 1 2 3 4 5 6 7 8 9 10 11 12; do echo $n; sleep 1; done"
    done = cluster.run(
        f"{SUBMIT} --stall-timeout 8 --in-image rig/busybox -- sh -c '{talking}; sleep 30$NODE_RANK; true'"
    )
    assert done.returncode == 124 and "node1: 12\n" in done.stdout and "no output for 8s" in done.stderr, done.stderr
    assert set(re.findall(r"in container \w+, \d+ asleep.*: sleep (30\d)", done.stderr)) == {"300", "301"}
    cluster.assert_nothing_left()


@pytest.mark.thorough
@pytest.mark.skipif(not TORCH.exists(), reason="PyTorch is not installed")
@on_both
def test_torchrun_needs_no_flags_and_a_killed_worker_names_its_node(cluster, site):
    repo, _ = cluster.repository({"train.py": TRAIN})
    lent = " ".join(f"--mount {folder}:ro" for folder in (TORCH, "/lib", "/lib64"))
    line = f"{SUBMIT} --in-image rig/busybox {lent} --engine-option=--env=PATH={TORCH}/bin:/bin --repo {repo}"
    assert cluster.sh(f"{line} -- torchrun train.py").count(": sum 10 of 4\n") == 4
    done = cluster.run(f"{line} -- torchrun train.py until-killed")
    [node] = set(re.findall("(?m)^(node.): .*Signal 9", done.stdout))
    assert done.returncode == 1 and f"rank 1 on {node}: the command exited 1" in done.stderr, done.stdout + done.stderr
    assert "killed by a signal" in done.stderr and failures(cluster) == {node: 1}
    cluster.assert_nothing_left()


@pytest.mark.thorough
@on_both
def test_the_schedulers_address_serves_where_a_name_means_loopback(cluster, site):
    cluster.change("/etc/hosts", "127.0.0.1 localhost head\n127.0.1.1 node1 node2")
    output = cluster.sh(f"{SUBMIT} -- sh -c 'echo $NODE_RANK $MASTER_ADDR'")
    [first] = re.findall(r"(?m)^node(\d): 0 ", output)
    assert output.count(f" 127.0.0.1{first}\n") == 2, output


@pytest.mark.thorough
def test_in_an_image_only_the_tasks_of_the_users_own_srun_are_told_their_count(cluster):
    show = "--in-image rig/busybox -- sh -c 'echo tasks=$SLURM_NTASKS.'"
    assert cluster.sh(f"srun -n2 -w node1 aicrun exec {show}").count("tasks=2.") == 2
    assert cluster.sh(f"{SUBMIT} {show}").count("tasks=.") == 2
