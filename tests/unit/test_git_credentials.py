"""Which of a repository's credentials travel, and that a kept worktree holds none."""

from aicrun.worktrees import credentials


def test_a_proxys_password_stays_behind():
    config = [(key, "http://me:secret@proxy:3128") for key in ("http.proxy", "remote.origin.proxy")]
    config.append(("remote.origin.url", "https://ci:token@server/app"))
    assert credentials.in_config(config) == {"https://server": ("ci", "token")}


def test_a_mirrored_config_loses_its_credentials_and_nothing_else(tmp_path):
    header, login = "\textraheader = AUTHORIZATION: basic c2VjcmV0\n", "ci:token@"
    config = f'[http "https://server/"]\n{header}[remote "origin"]\n\turl = https://{login}server/app\n'
    tree = tmp_path / "tree"
    names = ["app/.git/config", "app/.git/modules/lib/config", "app/config", "../outside"]
    for path in (tree / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(config)
    (tree / "app/.git/modules/config").symlink_to(tmp_path / "outside")
    credentials.remove_from(tree)
    without = config.replace(header, "").replace(login, "")
    assert [(tree / name).read_text() for name in names] == [without, without, config, config]
