"""What doctor makes of the site's choices."""

import pytest

from aicrun import fs
from aicrun.admin import doctor
from aicrun.head import spawn
from aicrun.settings import Settings


@pytest.mark.parametrize(
    ("setting", "option", "consequence"),
    [
        ("state_dir", "noexec", "shims work only on the node of their exec"),
        ("worktree_dir", "noexec", "the scripts of a --repo cannot be started"),
        ("state_dir", "nocto", "logs and cancels can be a minute late"),
    ],
)
def test_a_harmful_mount_option_is_named(monkeypatch, tmp_path, setting, option, consequence):
    monkeypatch.setattr(fs, "mount_table", lambda: [fs.Mount(tmp_path / "share", "nfs", frozenset({"rw", option}))])
    settings = Settings(state_dir=str(tmp_path / "state"))
    assert list(doctor.check_mounts(settings)) == []
    [check] = doctor.check_mounts(settings._replace(**{setting: str(tmp_path / "share/x")}))
    assert (check.name, check.result) == (option, "warning") and check.detail.endswith(consequence)


@pytest.mark.parametrize(
    ("said", "named"),
    [
        ("KillUserProcesses=yes", True),
        ("KillUserProcesses=no", False),
        ("KillUserProcesses=no\nKillOnlyUsers=other ci", True),
        ("KillUserProcesses=yes\nKillExcludeUsers=ci", False),
    ],
)
def test_kill_user_processes_is_named_where_it_hits_this_user(monkeypatch, tmp_path, said, named):
    (tmp_path / "loginctl").write_text(f"#!/bin/sh\necho '{said}'")  # the VM suite has the real one
    (tmp_path / "loginctl").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(spawn, "user_name", lambda: "ci")
    found = {check.name: check.result for check in doctor.check_logouts()}
    assert found == ({"logouts": "warning"} if named else {})
