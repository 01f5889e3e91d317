"""Defaults for mounts, caches and sbatch options, and the ways to write an image's name."""

from pathlib import Path

import pytest

from aicrun import settings
from aicrun.containers.context import Context
from aicrun.containers.images.flags import InImage
from aicrun.errors import UsageError
from aicrun.node import image_folders
from aicrun.schedulers import batch, defaults
from aicrun.settings import Settings


@pytest.mark.parametrize(
    ("default", "given", "variable", "applied"),
    [
        ("-p a --time 30", "", "", "--partition=a --time=30"),
        ("-p a --time 30", "--part=b", "", "--time=30"),
        ("-p a --time 30", "", "SBATCH_TIMELIMIT", "--partition=a"),
        ("-p a --partition=b", "", "", "--partition=b"),
        ("--gpus 2 --mem 1G", "--gres=gpu:1 --mem-per-cpu=1G", "", ""),
        ("--gres=gpu:2", "-G1", "", ""),
        ("--gpus 2", "", "SBATCH_GRES", ""),
        ("--gres=nvme:1", "--gpus 1", "", "--gres=nvme:1"),
        ("--gres=nvme:1", "--gres=gpu:1", "", ""),
        ("--exclusive", "--oversubscribe", "", ""),
    ],
)
def test_a_default_gives_way_to_whatever_speaks_of_the_same(default, given, variable, applied):
    found = defaults.applying(default.split(), batch.SBATCH.scan(given.split())[0], [variable])
    assert " ".join(batch.spelled(found)) == applied


@pytest.mark.parametrize("words", ["mi300", "--wrap=true", "--time", "--nonsense 3", "-p a -- b"])
def test_a_default_that_is_no_option_is_refused(words):
    with pytest.raises(UsageError, match="the setting sbatch_options"):
        defaults.applying(words.split(), [], [])


@pytest.mark.parametrize(
    "value",
    ["\"-p a --comment 'b c'\"", '["-p", "a", "--comment", "b c"]', '["-p a", " --comment \'b c\' "]'],
)
def test_options_may_be_written_as_a_line_as_words_or_as_pairs(value):
    Path("aicrun.toml").write_text(f"sbatch_options = {value}")
    assert settings.load().sbatch_options == ("-p", "a", "--comment", "b c")


@pytest.mark.parametrize("value", ["3", '["a", 3]', '[["a"]]', '{a = "b"}', '"\'a"'])
def test_a_list_of_anything_else_is_refused(value):
    Path("aicrun.toml").write_text(f"mounts = {value}")
    with pytest.raises(UsageError, match=r"aicrun\.toml: mounts: "):
        settings.load()


def test_lists_add_up_and_an_empty_one_starts_anew(tmp_path, monkeypatch):
    (tmp_path / "config/aicrun").mkdir(parents=True)
    (tmp_path / "config/aicrun/aicrun.toml").write_text('caches = ["user"]\nmounts = ["/user"]')
    Path("aicrun.toml").write_text('caches = ["project"]\nmounts = []')
    monkeypatch.setenv("AICRUN_CACHES", "one two")
    found = settings.load({"caches": ["runner"]})
    assert (found.caches, found.mounts) == (("user", "project", "one", "two", "runner"), ())


def mounts_of(flags, chosen):
    context, home = Context(None, chosen, {}, None, run_folder="/run"), "/root" if flags.as_root else "/aicrun/home"
    planned = image_folders.planned(flags, context, {"SET": "/usr"}, home)
    return {mount.target: mount.source for mount in planned if mount.target != "/run/scratch"}


def test_a_flag_beats_a_setting_for_the_same_target():
    flags = InImage.of_flags("app", False, ["/etc:/aicrun/home/.cache/pip/", "${SET}/bin"], (), ["b:/b"])
    assert mounts_of(flags, Settings(caches=("pip", "uv"), mounts=("/missing:/b",))) == {
        "/aicrun/home": "/run/home",
        "/aicrun/home/.cache/pip": "/etc",
        "/aicrun/home/.cache/uv": "/CACHES/uv",
        "/b": "/CACHES/b",
        "/usr/bin": "/usr/bin",
    }


def test_root_keeps_the_images_home():
    assert mounts_of(InImage.of_flags("app", True, (), (), ["pip"]), Settings()) == {"/root/.cache/pip": "/CACHES/pip"}


def test_a_missing_mount_is_traced_to_the_setting():
    with pytest.raises(UsageError, match="the setting mounts has /missing:/b"):
        mounts_of(InImage("app"), Settings(mounts=("/missing:/b",)))


@pytest.mark.parametrize("spec", ["", "../up", "/data", ".hidden", "a b", "pip:relative", "pip:/a:/b", "pip:~user"])
def test_a_cache_that_is_written_wrong_is_refused(spec):
    with pytest.raises(UsageError, match="--cache"):
        InImage.of_flags("app", False, (), (), [spec])


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("docker://reg.test/app:1", "reg.test/app:1"),
        ("reg.test#team/app:1", "reg.test/team/app:1"),
        ("docker://me@reg.test:5000#app@sha256:ab", "reg.test:5000/app@sha256:ab"),
        ("registry#app", "registry:443/app"),
        ("dockerd://app", "app"),
        ("./build#2/app", "./build#2/app"),
        ("app#2.tar", "app#2.tar"),
    ],
)
def test_names_as_apptainer_and_enroot_write_them(written, name):
    assert InImage.of_flags(written, False, (), ()).image == name


@pytest.mark.parametrize("written", ["docker://", "oras://reg.test/app", "https://reg.test/app.tar"])
def test_other_schemes_are_refused_before_the_queue(written):
    with pytest.raises(UsageError, match="--in-image takes"):
        InImage.of_flags(written, False, (), ())
