"""What a worktree is called, whether it is private, and which commit it gets in CI."""

import pytest

from aicrun.ci import commit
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
    assert source.of_repository(repo) == source.Source(name, False, is_shielded)


@pytest.mark.parametrize(("given", "name"), [("my app: $1", "myapp1"), (".aicrun", "aicrun"), ("-_x_", "x")])
def test_odd_characters_are_dropped(given, name):
    assert source.name_for(given) == name


def test_names_of_which_nothing_is_left_stay_apart():
    assert len({source.name_for(given) for given in ("日本", "中国", "...", "")} - {""}) == 4


SHA = "1" * 40
CI_RUNS = [
    {
        "GITHUB_RUN_ID": "7",
        "GITHUB_SERVER_URL": "https://example.org",
        "GITHUB_REPOSITORY": "Team/app",
        "GITHUB_SHA": SHA,
    },
    {"CI_PIPELINE_ID": "7", "CI_PROJECT_URL": "https://example.org/team/app", "CI_COMMIT_SHA": SHA},
    {"BUILDKITE_BUILD_NUMBER": "7", "BUILDKITE_REPO": "git@example.org:team/app.git", "BUILDKITE_COMMIT": SHA},
]
SPELLINGS = {
    "https://example.org/team/app": SHA,
    "https://x-access-token:hunter2@example.org/team/app.git/": SHA,
    "ssh://git@ssh.example.org:443/team/app.git": SHA,
    "git@example.org:team/app": SHA,
    "work:team/app.git": SHA,
    "https://example.org/team/app-docs": "",
    "https://example.org/fork/app": "",
    "https://example.com/team/app": "",
    "/team/app": "",
}


@pytest.mark.parametrize("variables", CI_RUNS)
def test_the_ci_runs_commit_is_meant_only_for_its_own_repository(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert {repo: commit.for_repository(repo) for repo in SPELLINGS} == SPELLINGS


@pytest.mark.parametrize(
    ("system", "variables", "ref", "expected"),
    [
        (0, {"GITHUB_REF": "refs/heads/fix"}, "", ("refs/heads/fix", SHA)),
        (0, {"GITHUB_REF": "refs/pull/5/merge"}, SHA, ("refs/pull/5/merge", SHA)),
        (0, {"GITHUB_REF": "main"}, "", ("refs/heads/main", SHA)),
        (0, {"GITHUB_REF": "refs/heads/fix"}, "main", ("main", "")),
        (0, {}, "", (SHA, "")),
        (1, {"CI_COMMIT_BRANCH": "fix"}, "", ("refs/heads/fix", SHA)),
        (1, {"CI_COMMIT_TAG": "v1"}, "", ("refs/tags/v1", SHA)),
        (2, {"BUILDKITE_BRANCH": "v1", "BUILDKITE_TAG": "v1"}, "", ("refs/tags/v1", SHA)),
        (2, {"BUILDKITE_BRANCH": "main", "BUILDKITE_PULL_REQUEST": "5"}, "", (SHA, "")),
        (2, {"BUILDKITE_BRANCH": "fix", "BUILDKITE_COMMIT": "HEAD"}, "", ("fix", "")),
    ],
)
def test_the_ci_runs_commit_comes_under_its_name(monkeypatch, system, variables, ref, expected):
    for name, value in (CI_RUNS[system] | variables).items():
        monkeypatch.setenv(name, value)
    assert commit.ref_and_commit("https://example.org/team/app", ref) == expected
