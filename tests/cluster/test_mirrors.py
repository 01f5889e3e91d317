"""The mirror is a cache: whatever has happened to it, a run gets its commit. And what is old goes."""

import pytest

from tests.waiting import until

EXEC = "aicrun exec --scheduler local --gpus 0"
COMMIT = "git -c user.name=t -c user.email=t@example.invalid commit -qam more"


def test_a_damaged_mirror_is_rebuilt(cluster):
    cluster.repository({"old": "one", "new": "one"})
    cluster.sh(
        f"git init -q; {EXEC} --repo repo -- true; cd repo; echo two >new; {COMMIT}; cd ..; {EXEC} --repo repo -- true"
    )
    commit = cluster.sh("git -C repo rev-parse HEAD").strip()
    cluster.sh("cd state/mirrors; chmod u+w */git/objects/pack/*; truncate -s 20 */git/objects/pack/*.pack")
    for ref in (commit, "main"):
        assert cluster.sh(f"{EXEC} --repo repo --ref {ref} -- cat old new") == "onetwo\n"
    assert cluster.sh(f"rm -rf repo/.git; {EXEC} --repo repo --ref {commit} -- cat old") == "one"
    assert cluster.sh("git for-each-ref; git count-objects -v | grep in-pack") == "in-pack: 0\n"


@pytest.mark.cold
def test_a_cancelled_fetch_leaves_nothing_and_half_copies_and_old_programs_age_out(cluster):
    cluster.repository({"file": ""})
    cluster.sh(f"{EXEC} --repo repo -- true; cd repo; head -c 20M /dev/urandom >file; {COMMIT}")
    cluster.write("slow", '#!/bin/sh\n"$@" | { head -c 1M; sleep 300; }')
    cluster.write("gitconfig", f"[uploadpack]\npackObjectsHook = {cluster.cwd}/slow")
    run = cluster.spawn(f"GIT_CONFIG_GLOBAL=$PWD/gitconfig exec {EXEC} --repo repo -- true")
    until(lambda: list(cluster.path("state/worktrees").rglob("tmp_pack*")))
    run.signal("TERM"), run.wait()
    assert not list(cluster.path("state").rglob("tmp_pack*"))
    cluster.sh("cd state/mirrors/*/git/objects/pack; echo half a copy >tmp_0123")
    cluster.sh(f"AICRUN_STATE_DIR={cluster.state} aicrun status --host head", "other")
    cluster.write("state/code/code-mine.zip", "")
    cluster.write(f"state/code/.code-{24 * 'a'}.cpython-311.4242.zip.{16 * 'b'}", "a draft")
    cluster.write("state/shims/aicrun-shims-mine/notes", "")
    everything = "cd state; find shims code -mindepth 1 -maxdepth 1; find mirrors -name 'tmp_*'"
    young = cluster.sh(everything)
    cluster.sh("aicrun cleanup --orphans")
    assert cluster.sh(everything) == young
    cluster.sh("cd state; find shims code mirrors/*/git | xargs touch -hd '40 days ago'; aicrun cleanup --orphans")
    assert sorted(cluster.sh(everything).split()) == ["code/code-mine.zip", "shims/aicrun-shims-mine"]
    cluster.sh(f"{EXEC} --repo repo -- true")
