"""The guard runs with only what its image holds, and knows processes by their sockets."""

import re
from pathlib import Path

import pytest

from aicrun.containers import guard, guard_program, helpers
from aicrun.schedulers.slurm import place

NAMES = [
    "/var/spool/slurmd/gpu_1_812.4294967291",
    "/var/spool/slurmd/gpu_1_812.0",
    "/var/spool/slurmd/gpu_1_812.3.1",
    "/var/spool/slurmd/gpu_1_1812.4294967292",
    "/var/spool/slurmd/gpu_812_9.4294967291",
    "@aicrun-exec-0123",
    "@aicrun-exec-01234",
    "",
]


def test_its_image_has_every_module_that_it_imports():
    imported = re.findall(r"(?m)^ *import (\w+)", Path(guard_program.__file__).read_text())
    assert set(imported) == set(helpers.MODULES)


@pytest.mark.parametrize(
    ("pattern", "inodes"),
    [
        (place.stepd_sockets("812", lasting=True), [0]),
        (place.stepd_sockets("812"), [0, 1, 2]),
        (place.stepd_sockets("81"), []),
        (guard.socket_of_exec("0123"), [5]),
    ],
)
def test_it_finds_the_sockets_of_its_own_job_or_exec(pattern, inodes, tmp_path, monkeypatch):
    row = "0000000000000000: 00000002 00000000 00010000 0001 01 {:5} {}"
    (tmp_path / "unix").write_text("".join(row.format(*entry).rstrip() + "\n" for entry in enumerate(NAMES)))
    monkeypatch.setattr(guard_program, "SOCKETS", tmp_path / "unix")
    assert sorted(map(int, guard_program.sockets(pattern))) == inodes
