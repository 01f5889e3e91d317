"""The same questions, put to git in a plain checkout and in a worktree."""

import base64
import os
import shutil
import subprocess

import pytest

from aicrun.client import sync
from aicrun.errors import UsageError
from aicrun.settings import Settings
from tests.leaks import files_holding
from tests.rig.git_server import GitServer
from tests.variants import thorough, thorough_except

pytestmark = pytest.mark.skipif(not shutil.which("git-lfs"), reason="git-lfs is not installed")

TOKEN = "hunter2-token"
BASIC = base64.b64encode(f"x-access-token:{TOKEN}".encode()).decode()
WITH_TOKEN = f"AICRUN_REPO_TOKEN={TOKEN}"
HEADER = f"-c http.extraHeader='AUTHORIZATION: basic {BASIC}'"

# `app` has tags, branches, a pull request, an LFS file, and a submodule that has both of those too.
PROJECTS = """
commit() { git add -A; git commit -qm "$1"; }
new() { mkdir -p $1; cd $1; git init -qb $2; git lfs install --local >/dev/null; git lfs track '*.bin' >/dev/null; }
add() { git -c protocol.file.allow=always submodule add -q "$@"; }
(new team/inner main; echo inner >file; commit inner)
(new team/lib trunk; echo lib weights >lib.bin; add ../inner 'in ner'; commit lib; git tag v0.1)
new team/app main
mkdir src; echo one >src/file; echo '*.o' >.gitignore; echo old weights >model.bin; commit one; git tag -am v1.2.0 v1.2.0
echo new weights >model.bin; add ../lib vendor/lib; commit two; git tag light
git checkout -qb feature/x; echo feature >src/feature; commit feature
git checkout -q main; echo three >src/file; commit three
git checkout -qb pull main~; echo pull >src/pull; commit pull
git checkout -q --detach main; git merge -q --no-ff -m merge pull; git update-ref refs/pull/5/merge HEAD
git checkout -q main; git branch -qD pull
cd ../lib; echo later >file; commit later
"""
LOCAL_QUESTIONS = """
git diff-index --name-status HEAD
git rev-parse HEAD --abbrev-ref HEAD --is-shallow-repository --show-prefix
git rev-parse --abbrev-ref @{upstream}
git describe --dirty --long
git describe --tags
git for-each-ref
git log --format=%s
git ls-files
git status --short --branch
git stash list
git diff --name-only origin/main...HEAD
git config remote.origin.fetch
git config project.flavour
git submodule status --recursive .
test -f .gitmodules && git submodule foreach --recursive 'git for-each-ref; git status --short --branch; test -f .git'
git lfs ls-files
git fsck --no-dangling --no-progress
cat model.bin vendor/lib/lib.bin
"""
REMOTE_QUESTIONS = """
git remote get-url origin
git fetch -q origin refs/pull/5/merge && git rev-parse FETCH_HEAD
git submodule -q update --remote --recursive && git submodule status --recursive
git checkout -qf v1.2.0 && git lfs pull && cat model.bin
"""


@pytest.fixture(scope="module")
def projects(tmp_path_factory):
    folder = tmp_path_factory.mktemp("projects")
    config = folder / "gitconfig"
    config.write_text("[user]\nname = test\nemail = test@example.invalid\n")
    env = os.environ | {"GIT_CONFIG_GLOBAL": str(config), "GIT_CONFIG_NOSYSTEM": "1", "GIT_LFS_SKIP_SMUDGE": "1"}
    subprocess.run(["sh", "-ec", PROJECTS], cwd=folder, env=env, check=True)
    return folder


@pytest.fixture
def server(projects, git, tmp_path, monkeypatch):
    """Serves a copy of the projects, as $URL. Nothing has set up LFS for git, as on a fresh head node."""
    for name in ("git-lfs", "rm", "cp", "ln", "grep", "tr", "dirname", "wc"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name, path=os.defpath))
    for name, questions in {"local": LOCAL_QUESTIONS, "all": LOCAL_QUESTIONS + REMOTE_QUESTIONS}.items():
        lines = (
            f"{{ {line}; }} 2>/dev/null; echo {number}: $?" for number, line in enumerate(questions.split("\n")) if line
        )
        (tmp_path / "bin" / f"ask-{name}").write_text("\n".join(["#!/bin/sh", *lines]))
        (tmp_path / "bin" / f"ask-{name}").chmod(0o755)
    shutil.copytree(projects, tmp_path / "served")
    with GitServer(tmp_path / "served", TOKEN) as server:
        variables = {"URL": f"{server.url}/team/app", "GIT_CONFIG_NOSYSTEM": "1", "GIT_TERMINAL_PROMPT": "0"}
        for name, value in (variables | {"no_proxy": "*", "HOME": str(tmp_path)}).items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def plain(sh, server, tmp_path):
    """Makes the clone `app` by hand, runs a script in it, and returns a variable that gives git the token."""
    (tmp_path / "plain.config").write_text(
        f'[http "{server.url}/"]\nextraHeader = AUTHORIZATION: basic {BASIC}\n'
        '[filter "lfs"]\nprocess = git-lfs filter-process\nclean = git-lfs clean -- %f\nsmudge = git-lfs smudge -- %f\nrequired\n'
    )
    variable = f"GIT_CONFIG_GLOBAL={tmp_path}/plain.config"

    def make(script="", flags=""):
        steps = f"git clone -q {flags} $URL app; cd app; {script or ':'}; git submodule -q update --init --recursive"
        passed(sh(f"set -e; export {variable}; {steps}"))
        return variable

    return make


def passed(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def in_ci(server, ref, commit):
    return f"GITHUB_RUN_ID=7 GITHUB_SERVER_URL={server.url} GITHUB_REPOSITORY=team/app GITHUB_REF={ref} GITHUB_SHA={commit}"


def assert_no_token(tmp_path):
    assert files_holding(TOKEN, tmp_path / "state") == files_holding(BASIC, tmp_path / "state") == []


DETACHED = "git checkout -q --detach {}; git branch -qD main"
PULL = "git fetch -q origin refs/pull/5/merge:refs/remotes/pull/5/merge; " + DETACHED.format("pull/5/merge")
OVERTAKEN = "git update-ref refs/remotes/origin/main main~; git reset -q --hard origin/main"


@pytest.mark.parametrize(
    ("flags", "ci_ref", "by_hand"),
    [
        thorough("", "", ""),
        thorough("--ref feature/x", "", "git checkout -q feature/x; git branch -qD main"),
        ("--ref v1.2.0", "", DETACHED.format("v1.2.0")),
        thorough("--ref $COMMIT", "", DETACHED.format("main~")),
        thorough("--ref refs/pull/5/merge", "", PULL),
        ("--ref $COMMIT", "refs/heads/main", OVERTAKEN),
        thorough("", "refs/tags/light", DETACHED.format("light")),
        thorough("", "refs/pull/5/merge", PULL),
    ],
    ids=["default", "branch", "tag", "commit", "pull", "ci-branch-that-has-moved-on", "ci-tag", "ci-pull"],
)
def test_repo(sh, server, plain, tmp_path, flags, ci_ref, by_hand):
    config = plain(by_hand)
    commit = passed(sh("git -C app rev-parse HEAD")).strip()
    ci = in_ci(server, ci_ref, commit) if ci_ref else ""
    ours = sh(f"COMMIT={commit}; {ci} {WITH_TOKEN} aicrun exec --repo $URL {flags} -- ask-all")
    assert passed(ours) == passed(sh(f"cd app; {config} ask-all"))
    assert ours.stdout.count("old weights\n") and ": 127" not in ours.stdout
    assert_no_token(tmp_path)


@pytest.mark.thorough
def test_a_checkout_needs_nothing_outside_itself_and_no_variable(sh, plain, tmp_path):
    config = plain()
    alone = f"mv $PWD {tmp_path}/moved; rm -rf $AICRUN_STATE_DIR/mirrors; cd {tmp_path}/moved"
    ours = sh(f"{WITH_TOKEN} aicrun submit --repo $URL -- sh -c '{alone}; env -i PATH=$PATH ask-all'")
    assert passed(ours) == passed(sh(f"cd app; {config} ask-all"))


@pytest.mark.thorough
def test_a_second_run_downloads_nothing_sees_the_server_as_it_is_and_nothing_of_the_first(sh, server, plain):
    vandal = "git tag mine; git tag -d light; git config project.flavour x; git fetch -q origin pull/5/merge:pr"
    vandal += "; git reset -q --hard v1.2.0; git remote remove origin; git gc -q --prune=now; rm -r .git/lfs"
    passed(sh(f"{WITH_TOKEN} aicrun exec --repo $URL -- sh -ec '{vandal}'"))
    passed(sh("cd served/team/app; git tag -am new v2.0; git tag -d v1.2.0; git branch -D feature/x"))
    server.downloads.clear()
    ours = sh(f"{WITH_TOKEN} aicrun exec --repo $URL -- ask-local")
    assert len(server.downloads) == 1 and server.downloads[0] < 500  # the new tag
    assert passed(ours) == passed(sh(f"{plain()}; cd app; export GIT_CONFIG_GLOBAL; ask-local"))


@pytest.mark.thorough
def test_a_tag_that_no_longer_names_the_ci_runs_commit_is_refused(sh, server):
    commit = passed(sh("git -C served/team/app rev-parse main")).strip()
    done = sh(f"{in_ci(server, 'refs/tags/light', commit)} {WITH_TOKEN} aicrun exec --repo $URL -- true")
    assert done.returncode == 125 and "refs/tags/light" in done.stderr, done.stderr


@pytest.mark.thorough
def test_a_known_commit_is_refused_with_a_wrong_token(sh, server):
    commit = passed(sh(f"{WITH_TOKEN} aicrun exec --repo $URL -- git rev-parse HEAD")).strip()
    done = sh(f"AICRUN_REPO_TOKEN=expired aicrun exec --repo $URL --ref {commit} -- true")
    assert done.returncode == 125 and "Authentication failed" in done.stderr, done.stderr


def test_the_token_is_not_kept_collected_logged_or_stored_by_the_users_helper(sh, server, tmp_path):
    (tmp_path / "user.config").write_text(f"[credential]\nhelper = store --file={tmp_path}/stored\n")
    job = "git fetch -q; git -C vendor/lib fetch -q; cp -a . ../copy; mv ../copy .; env; git config -l; git remote -v"
    run = f"aicrun submit --debug --repo $URL --collect . --collect .git/.* -- sh -ec '{job}'"
    done = sh(f"GIT_CONFIG_GLOBAL=$PWD/user.config {WITH_TOKEN} {run}")
    assert TOKEN not in passed(done) + done.stderr
    assert list(tmp_path.glob("state/kept/*/app/copy/.git/config")) and (tmp_path / "aicrun-results/.git").is_dir()
    assert_no_token(tmp_path)
    assert sh(f"grep -rl {TOKEN} aicrun-results stored").stdout == ""


@pytest.mark.parametrize("line", ["exec --repo $URL", thorough("submit --send app")])
def test_questions_and_a_fetch_of_nothing_are_no_results(sh, plain, tmp_path, line):
    plain()
    job = "touch .git/index; ask-local; git fetch -q"
    passed(sh(f"{WITH_TOKEN} aicrun {line} -- sh -ec '{job}'"))
    assert not list(tmp_path.glob("state/kept/*"))


def test_the_token_goes_to_no_other_server(sh, server, git, tmp_path):
    with GitServer(server.root, "another") as other:
        job = f"git fetch {other.url}/team/lib || git -c lfs.url={other.url}/team/app.git/info/lfs lfs fetch --all"
        assert sh(f"{WITH_TOKEN} aicrun exec --repo $URL -- sh -c '{job}'").returncode not in (0, 125)
        git("served/team/app", f"git config -f .gitmodules submodule.vendor/lib.url {other.url}/team/lib")
        assert sh(f"{WITH_TOKEN} aicrun exec --repo $URL -- true").returncode == 125
        server.moved_to = other.url
        assert sh(f"{WITH_TOKEN} aicrun exec --repo $URL -- true").returncode == 125
        assert other.passwords == set()


@pytest.mark.parametrize(
    ("url", "token"), [("git@127.0.0.1:team/lib.git", TOKEN), ("ssh://git@127.0.0.1/team/lib", "")]
)
@pytest.mark.thorough
def test_a_submodule_with_an_ssh_address_on_the_same_server_comes_the_way_of_its_parent(sh, server, git, url, token):
    server.token = token
    git("served/team/app", f"git config -f .gitmodules submodule.vendor/lib.url {url}")
    job = "git submodule -q update --remote --recursive; cat vendor/lib/lib.bin vendor/lib/file vendor/lib/in*/file"
    done = sh(f"AICRUN_REPO_TOKEN={token} aicrun exec --repo $URL -- sh -ec '{job}'")
    assert passed(done) == "lib weights\nlater\ninner\n"


def test_a_submodule_that_cannot_be_read_is_named_and_can_be_left_out(sh, server):
    shutil.rmtree(server.root / "team/inner")
    line = (
        f"{WITH_TOKEN} aicrun submit --repo $URL {{}} -- sh -c 'git status --short; git submodule status --recursive'"
    )
    done = sh(line.format(""))
    assert done.returncode == 125 and f"submodule vendor/lib/in ner from {server.url}/team/inner" in done.stderr
    assert "--skip-submodule 'vendor/lib/in ner'" in done.stderr
    for flags, states in {"--skip-submodule 'vendor/lib/in ner/'": " -", "--no-submodules": "-"}.items():
        assert "".join(one[0] for one in passed(sh(line.format(flags))).splitlines()) == states


@pytest.mark.parametrize(
    ("mishap", "cause"),
    [
        ("rm bin/git-lfs", "git-lfs is not on PATH"),
        thorough("rm -r served/team/app/.git/lfs/objects", "does not exist on the server"),
        thorough("rm -r served/team/lib/.git/lfs/objects", "submodule vendor/lib"),
        thorough("git config -f user.config lfs.fetchexclude '*'", "lfs.fetchexclude"),
    ],
)
def test_lfs_pointers_are_an_error_unless_they_are_asked_for(sh, server, mishap, cause):
    line = f"GIT_CONFIG_GLOBAL=$PWD/user.config {WITH_TOKEN} aicrun exec --repo $URL {{}} -- head -c 7 model.bin"
    done = sh(f"git config -f user.config filter.lfs.process 'git-lfs filter-process'; {mishap}; {line.format('')}")
    assert done.returncode == 125 and all(word in done.stderr for word in (cause, ".bin", "--no-lfs")), done.stderr
    assert passed(sh(line.format("--no-lfs"))) == "version"


@pytest.mark.thorough
def test_lfs_files_of_a_local_repository_and_on_a_node_without_git_lfs(sh, server):
    job = "rm $OLDPWD/bin/git-lfs; git status --short; git describe --dirty --abbrev=0; cat model.bin"
    done = sh(
        f"GIT_LFS_SKIP_SMUDGE=1 aicrun exec --repo served/team/app -- sh -ec '{job.replace('$OLDPWD', os.getcwd())}'"
    )
    assert passed(done) == "v1.2.0\nnew weights\n"


EDITS = "echo x >src/file; git stash -q; echo y >src/file; echo z >src/staged; git add src; touch src/new src/left.o"
SENT = {
    "clone": ("", f"{EDITS}; rm .gitignore; echo '*.o' >.git/info/exclude; git config project.flavour 'a \"b\" \\ #'", "app"),
    "shallow": ("--depth 1", "", "app"),
    "alternates": ("--reference served/team/app", "", "app"),
    "subfolder": ("", EDITS, "app/src"),
    "submodule": ("", "", "app/vendor/lib"),
    "linked": ("", "git worktree add -q ../linked feature/x; cd ../linked", "linked"),
    "sparse": ("", "git sparse-checkout set --sparse-index vendor", "app"),
    "split-index": ("", "git update-index --split-index; git pack-refs --all", "app"),
}  # fmt: skip


@pytest.mark.parametrize("kind", thorough_except(SENT, "clone"))
def test_send(sh, plain, tmp_path, kind):
    flags, script, folder = SENT[kind]
    config = plain(script, flags)
    sources = " ".join(f"{tmp_path}/{name}" for name in ("app", "linked", "served") if (tmp_path / name).exists())
    job = f"unset GIT_CONFIG_GLOBAL; mkdir {tmp_path}/away; mv {sources} {tmp_path}/away; ask-local"
    expected = passed(sh(f"cd {folder}; export {config}; git status >/dev/null; ask-local"))
    ours = passed(sh(f"{config} aicrun submit --send {folder} -- sh -c '{job}'"))
    assert ours == expected


@pytest.mark.parametrize(
    "script",
    [
        "git config http.$SERVER/.extraheader 'AUTHORIZATION: basic {BASIC}'",
        thorough("git config -f $HOME/temp.config http.$SERVER/.extraheader 'AUTHORIZATION: basic {BASIC}'; git config includeIf.gitdir:$(git rev-parse --absolute-git-dir).path $HOME/temp.config"),
        thorough("git remote set-url origin $(git remote get-url origin | sed s,//,//ci:{TOKEN}@,); git pull -q --no-rebase $(git remote get-url origin) HEAD"),
        thorough("git config url.$(echo $SERVER | sed s,//,//ci:{TOKEN}@,)/.insteadOf $SERVER/; git config github.token {TOKEN}"),
        thorough(""),
    ],
    ids=["header", "included-header", "url", "instead-of", "variable"],
)  # fmt: skip
def test_credentials_of_a_sent_repository_serve_the_run_and_go_with_it(sh, server, plain, tmp_path, script):
    config = plain()
    script = script.format(TOKEN=TOKEN, BASIC=BASIC)
    passed(sh(f"SERVER={server.url}; for folder in app app/vendor/lib; do (cd $folder; {script or ':'}); done"))
    job = "git fetch -q; git submodule -q update --remote; git checkout -qf v1.2.0; cat model.bin; git config -l"
    send = f"aicrun submit --send app --collect .git -- env -u GIT_CONFIG_GLOBAL sh -ec '{job}'"
    done = sh(f"{config} {'' if script else WITH_TOKEN} {send}")
    assert "old weights\n" in passed(done) and list(tmp_path.glob("state/kept/*"))
    assert_no_token(tmp_path)
    assert sh(f"grep -rl -e {TOKEN} -e {BASIC} aicrun-results").stdout == ""


@pytest.mark.thorough
def test_sync(sh, plain, server, tmp_path):
    config = plain(EDITS)
    passed(sh(f"cp -a app twin; cd twin; export {config}; git status"))
    key = passed(sh(f"XDG_CACHE_HOME=$PWD/cache {config} aicrun alloc --sync app")).strip()
    try:
        ours = passed(sh(f"XDG_CACHE_HOME=$PWD/cache aicrun step --in {key} -- ask-all"))
    finally:
        sh(f"aicrun cleanup --run {key}")
    assert ours == passed(sh(f"cd twin; {config} ask-all"))
    afterwards = f"export {config}; git status >/dev/null; ask-local"
    assert passed(sh(f"cd app; {afterwards}")) == passed(sh(f"cd twin; {afterwards}"))


def test_sync_says_where_git_would_not_work(git, sh, capsys):
    git("repo", "mkdir sub; touch sub/file")
    sh("git clone -q --shared repo borrowed; git -C repo worktree add -q ../linked", check=True)
    for folder in ("borrowed", "linked"):
        with pytest.raises(UsageError, match=r"repo/\.git"):
            sync.rules_for(folder, (), None, Settings(host="head"))
        sync.rules_for(folder, ["/.git"], None, Settings(host="head"))
    sync.rules_for("repo", (), None, Settings(host="head"))
    assert capsys.readouterr().err == ""
    sync.rules_for("repo/sub", (), None, Settings(host="head"))
    assert "only a part of the repository" in capsys.readouterr().err


def test_an_edit_that_keeps_size_and_time_is_still_one_after_send(sh, git, server):
    git("repo", "echo one >file; touch -d @1000 file; ln -s file link")
    sh("cd repo; echo two >new; touch -d @1000 new; mv new file; git status", check=True)
    assert passed(sh("aicrun submit --send repo -- git diff-index --name-only HEAD")) == "file\n"


@pytest.mark.thorough
def test_a_sent_folder_with_lfs_pointers_is_refused_unless_they_are_asked_for(sh, plain):
    plain("git show HEAD:model.bin >model.bin")
    done = sh("aicrun submit --send app -- true")
    assert done.returncode == 125 and all(word in done.stderr for word in ("model.bin", "git lfs pull", "--no-lfs"))
    assert passed(sh("aicrun submit --send app --no-lfs -- head -c 7 model.bin")) == "version"
    assert passed(sh("aicrun submit --send app/src -- cat file")) == "three\n"


def test_no_history_travels_with_no_git_or_with_a_folder_that_its_repository_does_not_track(sh, git):
    git("home", "touch private")
    sh("mkdir home/project; touch home/project/file", check=True)
    for flags in ("home/project", "home --no-git"):
        assert sh(f"aicrun submit --send {flags} -- git rev-parse").returncode == 128
