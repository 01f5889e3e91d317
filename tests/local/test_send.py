"""--send: which files travel, and how they arrive."""

import io
import os
import shutil

import pytest

from aicrun.errors import AicrunError
from aicrun.worktrees import archive, send
from aicrun.worktrees.source import Options

COMMIT = "git -c user.name=t -c user.email=t@example.invalid commit -qm change"
LISTING = "sh -c 'find . -name .git -prune -o ! -type d -print | LC_ALL=C sort'"


@pytest.fixture(autouse=True)
def tools(plain_host, tmp_path):
    for name in ("rm", "chmod", "ln", "find", "sort", "readlink", "stat"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name, path=os.defpath))


def test_uncommitted_changes_travel_and_ignored_files_do_not(sh, tmp_path):
    sh(
        f"""set -e; mkdir tree; cd tree; git init -q; printf '*.o\\nbuild\\n' >.gitignore
        echo old >changed; touch deleted forced.o; git add -A; git add -f forced.o; {COMMIT}
        rm deleted; echo new >changed; mkdir build; touch left.o build/out $'odd\\xff name'
        printf '#!/bin/sh\\ncat changed; readlink link' >run; chmod +x run; ln -s /elsewhere link
        git init -q inner; echo skip >inner/.gitignore; touch inner/file inner/skip""",
        check=True,
    )
    listed = sh(f"aicrun submit --send tree -- {LISTING}").stdout.split("\n")
    names = [".gitignore", "changed", "forced.o", "inner/.gitignore", "inner/file", "link", "odd\ufffd name", "run"]
    assert listed[:-1] == [f"./{name}" for name in names]
    assert sh("aicrun run --send tree -- ./run").stdout == "new\n/elsewhere\n"
    assert sh(f"aicrun run --send tree/build -- {LISTING}").stdout == "./out\n"
    assert not [*tmp_path.glob("state/worktrees/*"), *tmp_path.glob("state/runs/*/sent/*")]


def test_a_folder_outside_any_repository_keeps_its_gitignore(sh):
    sh("mkdir tree; echo secret >tree/.gitignore; touch tree/secret tree/file")
    assert sh(f"aicrun run --send tree -- {LISTING}").stdout == "./.gitignore\n./file\n"


def send_and_unpack(fill, target):
    stream = io.BytesIO()
    writer = archive.Writer(lambda part, is_last: stream.write(part))
    fill(writer)
    writer.close(b"{}")
    send.unpack(io.BytesIO(stream.getvalue()), target, lambda seconds: None)


@pytest.mark.parametrize("name", ["../out", "link/out", "/out"])
def test_nothing_is_unpacked_outside_the_worktree(tmp_path, name):
    os.symlink(tmp_path, "link")
    with pytest.raises((AicrunError, FileExistsError)):
        send_and_unpack(
            lambda writer: (writer.add("link", "link"), writer.add_data(name, b"", 0o644)), tmp_path / "tree"
        )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("target", ["", "--collect-to out/first"])
def test_collected_files_are_not_sent_and_collected_again(sh, tmp_path, target):
    line = f"aicrun run --send . --collect '**/*.xml' {target} -- touch report.xml"
    done = sh(f"mkdir tree; cd tree; {line}; {line}; find . -type f")
    assert done.stdout == f"./{target.partition(' ')[2] or 'aicrun-results'}/report.xml\n", done.stderr


@pytest.mark.parametrize(("closed", "modes"), [("tree", "700 755 755"), ("tree/sub", "755 700 755")])
def test_folders_keep_their_modes(sh, closed, modes):
    make = f"umask 022; mkdir -p tree/sub/deep; touch tree/sub/deep/file; chmod 700 {closed}"
    done = sh(f"{make}; aicrun run --send tree -- stat -c %a . sub sub/deep")
    assert done.stdout.split() == modes.split(), done.stderr


@pytest.mark.parametrize(("offset", "mode"), [(0, 0o640), (1, 0o600)])
def test_another_group_does_not_get_the_rights_of_the_sources(tmp_path, monkeypatch, offset, mode):
    monkeypatch.setattr(os, "getgid", lambda: tmp_path.stat().st_gid + offset)
    send_and_unpack(lambda writer: writer.add_data("file", b"", 0o640), tmp_path / "tree")
    assert (tmp_path / "tree/file").stat().st_mode & 0o777 == mode


def test_without_git_only_a_folder_that_ignores_nothing_is_sent(sh):
    sh("mkdir -p plain/sub tree/sub; touch plain/sub/file tree/sub/secret; echo secret >tree/sub/.gitignore")
    sh("git init -q repo; mkdir repo/sub; rm bin/git")
    assert sh(f"aicrun run --send plain -- {LISTING}").stdout == "./sub/file\n"
    for folder in ("tree", "repo/sub"):
        done = sh(f"aicrun run --send {folder} -- true")
        assert done.returncode == 125 and "needs git" in done.stderr


def test_a_listing_that_git_could_not_complete_is_refused(sh):
    done = sh("mkdir tree; touch tree/secret; ln -s .gitignore tree/.gitignore; aicrun run --send tree -- true")
    assert done.returncode == 125 and ".gitignore" in done.stderr, done.stderr


def test_a_history_that_git_repacks_meanwhile_is_not_sent_in_part(sh, git):
    git("repo", "touch file")
    listed = send.entries("repo", Options(), [])
    sh("git -C repo gc -q", check=True)
    with pytest.raises(AicrunError, match="git gc"):
        send.pack(listed, archive.Writer(lambda part, is_last: None))
