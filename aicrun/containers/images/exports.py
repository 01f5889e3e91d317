"""Which of the variables that sbatch's --export and --export-file name go into an image."""

import re

from aicrun import fs
from aicrun.errors import UsageError, describe

# The fence, exec or the image sets these, and the host's values would break the container.
_NEVER = r"PATH|HOME|USER|LOGNAME|SHELL|PWD|OLDPWD|SHLVL|_|HOSTNAME|BASH_ENV|DOCKER_HOST|AICRUN_.*|SLURM_.*|SPUR_.*"
_NEVER += r"|\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
# These lead to the host's files. They are meant for the image only if the user has written out a value.
_OF_HOST = r"LD_\w+|PYTHON(PATH|HOME)|VIRTUAL_ENV|CONDA_\w+|TMPDIR|XDG_\w+"
_ENTRY = r"""(?:"[^"]*"|'[^']*'|[^,])+"""


def entries(option: str) -> list[str]:
    """Split a value of --export at the commas that are outside quotes."""
    return re.findall(_ENTRY, option)


def of_option(option: str) -> list[str]:
    """Return the names in a value of --export. ALL names nothing, since the host's whole environment does not fit."""
    pairs = (entry.partition("=")[:2] for entry in entries(option) if entry.upper() not in ("ALL", "NONE", "NIL"))
    return [name for name, is_assigned in pairs if _fits(name, is_written_out=bool(is_assigned))]


def of_file(assignments: list[str]) -> list[str]:
    """Return the names among the assignments of --export-file, which may be a dump of a whole environment."""
    names = (assignment.partition("=")[0] for assignment in assignments)
    return [name for name in names if _fits(name, is_written_out=False)]


def read_file(path: str) -> list[str]:
    """Return the assignments in the file of --export-file. As for sbatch, lines count only where there is no NUL."""
    if path.isdigit():
        raise UsageError(f"--export-file={path}: a file descriptor does not reach sbatch from here. Name a file.")
    try:
        content = fs.read(path).decode(errors="surrogateescape")
    except OSError as error:
        raise UsageError(f"--export-file: cannot read {describe(error)}.") from None
    return [entry for entry in content.split("\0" if "\0" in content else "\n") if "=" in entry]


def _fits(name: str, *, is_written_out: bool) -> bool:
    is_hosts = re.fullmatch(_NEVER, name) or (re.fullmatch(_OF_HOST, name) and not is_written_out)
    return re.fullmatch(r"[\w.-]+", name) is not None and not is_hosts
