import pytest

from aicrun import settings
from aicrun.errors import UsageError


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
