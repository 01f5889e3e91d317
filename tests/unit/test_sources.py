"""What a worktree is called, whether it is private, and which commit it gets in CI."""

import pytest

from aicrun.worktrees import source


@pytest.mark.parametrize(
    ("repo", "name", "is_shielded"),
    [
        ("https://example.org/team/app", "app", False),
        ("https://example.org/team/App.js.git/", "App.js", False),
        ("http://example.org:8080/app/.git", "app", False),
        ("https://me:hunter2@example.org/app.git", "app", True),
        ("https://me:hunter2@example.org", "example.org", True),
        ("ssh://git@example.org:22/team/app.git", "app", True),
        ("git@example.org:app.git", "app", True),
    ],
)
def test_a_remote_repository(repo, name, is_shielded):
    assert source.of_repository(repo) == (name, False, is_shielded)


@pytest.mark.parametrize(("given", "name"), [("my app: $1", "myapp1"), (".aicrun", "aicrun"), ("-_x_", "x")])
def test_odd_characters_are_dropped(given, name):
    assert source.name_for(given) == name


def test_names_of_which_nothing_is_left_stay_apart():
    assert len({source.name_for(given) for given in ("日本", "中国", "...", "")} - {""}) == 4
