"""The mirror is a cache: whatever has happened to it, a run gets its commit."""

import os
import subprocess

import pytest


def outside(script):
    """Run it with this machine's tools, which the PATH of these tests lacks."""
    return subprocess.check_output(["sh", "-ec", script], env={"PATH": os.defpath}, text=True)


def test_eight_runs_at_once_on_a_cold_mirror_of_a_shallow_clone(sh, git, tmp_path):
    git("repo", "echo one >file"), git("repo", "head -c 3M /dev/urandom >file")
    sh(f"git clone -q --depth 1 file://{tmp_path}/repo shallow", check=True)
    done = sh("for n in {1..8}; do (aicrun exec --repo shallow -- git fsck --no-progress; echo $?) & done; wait")
    assert done.stdout.split() == ["0"] * 8, done.stderr


@pytest.mark.parametrize(
    "mishap",
    [
        "find . -type f -delete",
        "find . -type f ! -name .aicrun -delete",
        "rm */.aicrun */git/HEAD",
        "rm -f */git/objects/pack/*",
        "rm -f */git/objects/pack/*.pack",
        "rm -f $(ls -t */git/objects/pack/* | tail -2)",
        "chmod u+w */git/objects/pack/*; truncate -s 20 */git/objects/pack/*.pack",
    ],
)
def test_a_damaged_mirror_is_rebuilt(sh, git, mishap):
    def checked_out(ref):
        done = sh(f"aicrun exec --repo repo --ref {ref} -- cat old new")
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    sh("git init -q", check=True)  # git must not fall back on a repository above the state directory
    git("repo", "echo one >old; echo one >new")
    assert checked_out("main") == ["one", "one"]
    commit = git("repo", "echo two >new")
    assert checked_out("main") == ["one", "two"]
    outside(f"cd state/mirrors; {mishap}")
    assert checked_out(commit) == checked_out("main") == ["one", "two"]
    outside("rm -rf repo/.git")
    assert checked_out(commit) == ["one", "two"]
    assert sh("git for-each-ref; git count-objects -v | sed -n /in-pack/p").stdout == "in-pack: 0\n"
