import os
import pwd

import pytest

from aicrun import settings
from aicrun.errors import UsageError

ME = pwd.getpwuid(os.getuid())
ROOT, USER, COLLEAGUE, TEAM = 0, 1000, 1001, 2000


def test_a_flag_beats_a_variable_beats_the_project_beats_the_user(tmp_path, monkeypatch):
    (tmp_path / "config/aicrun").mkdir(parents=True)
    (tmp_path / "config/aicrun/aicrun.toml").write_text("grace = 1\ntimeout = 1\nretries = 1\nbusy_mib = 1")
    (tmp_path / "aicrun.toml").write_bytes(b"\xef\xbb\xbfgrace = 2\r\ntimeout = '2m'\r\nretries = 2\r\n")
    monkeypatch.setenv("AICRUN_GRACE", "3")
    monkeypatch.setenv("AICRUN_RETRIES", " 3\n")
    found = settings.load({"grace": "4", "timeout": None})
    assert (found.grace, found.retries, found.timeout, found.busy_mib, found.guard) == (4, 3, 120, 1, True)


def test_the_projects_file_is_found_from_below_but_not_above_a_checkout(tmp_path, monkeypatch):
    (tmp_path / "aicrun.toml").write_text("grace = 9")
    (tmp_path / "project/src").mkdir(parents=True)
    (tmp_path / "project/.git").mkdir()
    monkeypatch.chdir(tmp_path / "project/src")
    assert settings.load().grace == 3
    (tmp_path / "project/aicrun.toml").write_text("grace = 5")
    assert settings.load().grace == 5


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("grase = 1", r"aicrun.toml: grase: no such setting.\nDid you mean grace\?"),
        ("guard = 'yes'", "aicrun.toml: guard: expected true or false"),
        ("grace = true", "aicrun.toml: grace: expected a duration"),
        ("grace = -1", "aicrun.toml: grace: expected a duration"),
        ("grace = nan", "aicrun.toml: grace: expected a duration"),
        ("scheduler = 'pbs'", "aicrun.toml: scheduler: expected one of"),
        ("[aicrun]\ngrace = 1", "aicrun.toml: aicrun: no such setting"),
        ("host = head", "aicrun.toml is not valid TOML.*line 1"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(tmp_path, content, complaint):
    (tmp_path / "aicrun.toml").write_text(content)
    with pytest.raises(UsageError, match=complaint):
        settings.load()


def test_rocm_aics_variables_are_fallbacks(monkeypatch):
    for name, value in {
        "AIC_SPUR_HOST": " head\r\n",
        "AIC_SPUR_CONTROLLER": "c:6817\n",
        "AIC_CI_STORAGE_ROOT": "\t/ci ",
    }.items():
        monkeypatch.setenv(name, value)
    assert settings.chosen() == {"host": "head", "controller": "c:6817", "state_dir": "/ci"}
    monkeypatch.setenv("AICRUN_HOST", "other")
    assert settings.load().host == "other"


@pytest.mark.parametrize(("encoding", "line"), [("latin-1", 2), ("cp1252", 2), ("utf-16", 1)])
def test_another_encoding_is_an_error_that_names_the_file_and_the_line(tmp_path, encoding, line):
    (tmp_path / "aicrun.toml").write_text('grace = 1\nstate_dir = "/home/josé/s"', encoding)
    with pytest.raises(UsageError, match=f"aicrun.toml is not valid UTF-8: line {line} "):
        settings.load()


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes the project's file with these owners, for a process that takes itself for USER."""
    if os.getuid():
        pytest.skip("only root can make another user's files")
    monkeypatch.setattr(os, "getuid", lambda: USER)
    monkeypatch.setattr(os, "getgid", lambda: USER)

    def write(content="grace = 9", *, file=USER, group=USER, mode=0o644, folder=USER, link=None):
        path = tmp_path / ("aicrun.toml" if link is None else "target")
        path.write_text(content)
        path.chmod(mode)
        os.chown(path, file, group)
        os.chown(tmp_path, folder, -1)
        if link is not None:
            (tmp_path / "aicrun.toml").symlink_to(path)
            os.lchown(tmp_path / "aicrun.toml", link, -1)

    return write


@pytest.mark.parametrize(
    "owners", [{"mode": 0o664}, {"folder": COLLEAGUE}, {"link": USER}, {"file": ROOT}, {"file": ROOT, "folder": ROOT}]
)
def test_a_projects_file_that_only_i_or_root_could_write_is_obeyed(project, owners):
    project(**owners)
    assert settings.load().grace == 9


@pytest.mark.parametrize(
    ("owners", "reason"),
    [
        ({"file": COLLEAGUE}, "is not yours"),
        ({"link": COLLEAGUE}, "is not yours"),
        ({"link": USER, "file": COLLEAGUE}, "is not yours"),
        ({"file": ROOT, "folder": COLLEAGUE}, "is not yours"),
        ({"mode": 0o666}, "can be changed by others"),
        ({"mode": 0o664, "group": TEAM}, "can be changed by others"),
    ],
)
def test_any_other_is_not_obeyed_until_it_is_trusted(project, tmp_path, monkeypatch, capsys, owners, reason):
    project(**owners)
    assert settings.chosen() == settings.chosen() == {}
    warning, advice = capsys.readouterr().err.splitlines()
    assert reason in warning and advice.endswith(f"export AICRUN_CONFIG={tmp_path}/aicrun.toml")
    monkeypatch.setenv("AICRUN_CONFIG", f"{tmp_path}/aicrun.toml")
    assert settings.load().grace == 9


def test_a_colleagues_file_is_never_read_and_an_exec_inside_a_run_does_not_warn_again(project, capsys):
    project("not TOML", file=COLLEAGUE)
    assert settings.load(above=settings.Settings(grace=5)).grace == 5 and not capsys.readouterr().err
    assert settings.load() == settings.Settings()


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("/scratch/$USER/aicrun", f"/scratch/{ME.pw_name}/aicrun"),
        ("/scratch/${USER}_x", f"/scratch/{ME.pw_name}_x"),
        ("$SCRATCH/x", "/big/$USER/x"),
        ("/a$$b", "/a$b"),
    ],
)
@pytest.mark.parametrize("name", ["state_dir", "worktree_dir", "history_dir", "signatures"])
def test_a_path_in_a_file_is_expanded_once(tmp_path, monkeypatch, name, written, meant):
    (tmp_path / "aicrun.toml").write_text(f"{name} = '{written}'")
    monkeypatch.delenv("USER", raising=False)
    monkeypatch.setenv("SCRATCH", "/big/$USER")
    found = settings.load().anchored()
    assert str(found.path(name)) == settings.chosen()[name] == settings.chosen({name: meant})[name] == meant
    monkeypatch.delenv("SCRATCH")
    assert settings.load(above=found) == found


@pytest.mark.parametrize(
    ("written", "complaint"),
    [("/$UNSET/x", "UNSET is unset or empty"), ("/${EMPTY}/x", "EMPTY is unset or empty"), ("/${A:-b}", "as .NAME")],
)
def test_a_path_that_cannot_be_expanded_is_an_error(tmp_path, monkeypatch, written, complaint):
    (tmp_path / "aicrun.toml").write_text(f"state_dir = '{written}'")
    monkeypatch.setenv("EMPTY", "")
    with pytest.raises(UsageError, match=f"state_dir is .*{complaint}"):
        settings.load()


def test_a_variable_may_name_the_user_unless_an_exec_has_set_it(monkeypatch):
    monkeypatch.setenv("USER", "ann")
    monkeypatch.setenv("AICRUN_STATE_DIR", "/a$b/$USER")
    assert settings.load().state_dir == "/a$b/ann"
    monkeypatch.setenv("AICRUN_RECORD", "/a$b/$USER/runs/key")
    assert settings.load().state_dir == "/a$b/$USER"


def test_the_head_node_expands_its_own_paths(tmp_path, monkeypatch):
    (tmp_path / "aicrun.toml").write_text("host = 'head'\nstate_dir = '$SCRATCH/$USER'\nssh_config = '/$USER/ssh'")
    monkeypatch.setenv("USER", "runner")
    sent = settings.chosen()
    assert sent["ssh_config"] == "/runner/ssh"
    monkeypatch.setenv("USER", "ci")
    monkeypatch.setenv("SCRATCH", "/big")
    assert settings.load(sent).state_dir == "/big/ci"
