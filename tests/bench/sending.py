"""--send and --sync beside rsync, over the same SSH."""

from tests.bench.measuring import TRIALS, medians, row
from tests.rig.runner import Runner

# Runs inside the cluster. Files of 1 to 16 KiB, fifty to a folder.
TREE = """
import os, sys
top, count = sys.argv[1], int(sys.argv[2])
for number in range(count):
    os.makedirs(folder := f"{top}/{number // 2500}/{number // 50}", exist_ok=True)
    with open(f"{folder}/{number}.py", "w") as file:
        file.write(os.urandom(512 << number % 5).hex())
"""
# Prints the seconds that a command takes, and the most MiB that one of its processes has held.
MEASURE = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[2:], check=True, stdout=open(sys.argv[1], "w"))
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""
PEAK = """
#!/bin/sh
while sleep 0.1; do ps -u ci -o rss=; done
"""
ALLOC = "aicrun alloc --host head"
STEP = "aicrun step --in $(cat key) --"


class Sender:
    def __init__(self, cluster):
        self.cluster, self.runner = cluster, Runner(cluster)
        cluster.write("tree.py", TREE)
        cluster.write("measure.py", MEASURE)
        self.runner.sh("mkdir empty; aicrun run --host head -- true")

    def measure(self, command, output="/dev/null"):
        self.cluster.sh("sync")  # or the writes of one tool would be flushed in the time of the next
        return [float(figure) for figure in self.runner.sh(f"python3 measure.py {output} {command}").split()]

    def rsync(self, folder):
        """Returns the seconds for a first copy, and for one that finds no change."""
        times = [self.measure(f"rsync -a {folder}/ head:{self.cluster.cwd}/copy")[0] for _ in range(2)]
        self.cluster.sh("rm -r copy")
        return times

    def alloc(self, flags, steps=0):
        """Returns the seconds for alloc, and for a step that changes nothing."""
        took = self.measure(f"{ALLOC} {flags}", "key")[0]
        each = medians([self.measure(f"{STEP} true") for _ in range(steps)])[0] if steps else 0
        self.release()
        return took, each

    def release(self):
        self.runner.sh("aicrun cleanup --run $(cat key)")
        self.cluster.await_only_records()

    def trial(self, folder):
        return [*self.rsync(folder), *self.alloc(f"--send {folder}", 3), *self.alloc(f"--sync {folder}", 3)]


def sending(cluster):
    """An allocation's own start is taken off, as is the start of rsync: each is measured with an empty folder."""
    sender = Sender(cluster)
    for count in (2000, 20000):
        sender.runner.sh(f"python3 tree.py tree{count} {count}")
    folders = ("empty", "tree2000", "tree20000")
    trials = [[sender.trial(folder) for folder in folders] for _ in range(TRIALS)]
    empty, *trees = (medians(figures) for figures in zip(*trials, strict=True))
    row("Sending, beyond an empty folder", "rsync (s)", "`--send` (s)", "Ratio", "`--sync` (s)", "Ratio")
    row("an empty folder, in all", empty[0], empty[2], "", empty[4], "")
    for name, tree in zip(("2,000 files", "20,000 files"), trees, strict=True):
        base, send, sync = (tree[at] - empty[at] for at in (0, 2, 4))
        row(name, base, send, send / base, sync, sync / base)
    print()
    row("A step that changes nothing", "rsync, one way (s)", "Without `--sync` (s)", "With it (s)", "Difference (s)")
    for name, tree in zip(("2,000 files", "20,000 files"), trees, strict=True):
        row(name, tree[1], tree[3], tree[5], tree[5] - tree[3])


def large_files(cluster):
    row("One file under `--sync`", "rsync (s)", "There (s)", "Back (s)", "Client (MiB)", "Largest on the cluster (MiB)")
    sender = Sender(cluster)
    cluster.write("peak", PEAK)
    for size in ("10M", "1000M"):
        sender.measure(f"{ALLOC} --sync empty", "key")
        sender.runner.sh(f"head -c {size} /dev/urandom >empty/file")
        watcher = cluster.spawn("exec ./peak", "root")
        base, there = sender.rsync("empty")[0], sender.measure(f"{STEP} true")
        back = sender.measure(f"{STEP} touch file")
        watcher.signal("TERM")
        watcher.wait()
        row(size, base, there[0], back[0], round(max(there[1], back[1])), max(map(int, watcher.stdout.split())) >> 10)
        sender.release()
        sender.runner.sh("rm empty/file")
