"""Slurm's configuration files, as an unprivileged user finds and reads them."""

import fnmatch
import os
import re
from collections.abc import Iterator

from aicrun.errors import Refusal
from aicrun.probe import Probe

MAX_FILES = 200
_FOLDERS = ("/etc/slurm", "/etc/slurm-llnl", "/usr/local/etc", "/run/slurm/conf")  # the last is configless


def slurm_conf(probe: Probe) -> str | None:
    def candidates() -> Iterator[str]:
        yield probe.var("SLURM_CONF") or ""
        yield from (f"{folder}/slurm.conf" for folder in _FOLDERS)
        if scontrol := probe.find("scontrol"):
            yield os.path.normpath(f"{probe.resolve(scontrol)}/../../etc/slurm.conf")

    return next((path for path in candidates() if path and probe.exists(path)), None)


def lines(probe: Probe, path: str, cluster: str = "") -> Iterator[dict[str, str]]:
    """Each line's Key=value pairs, with lower-case keys in their order, and Include followed."""
    opened = 0

    def read(file: str) -> Iterator[dict[str, str]]:
        nonlocal opened
        if (opened := opened + 1) > MAX_FILES:
            raise Refusal(f"{path} includes more than {MAX_FILES} files. Does {file} include itself?")
        source = re.sub(r"(?<!\\)#.*", "", probe.read(file))
        for line in re.sub(r"\\[ \t]*\n", "", source).splitlines():
            if include := re.match(r'\s*include\s+"?([^\s"]+)', line, re.IGNORECASE):
                folder, name = os.path.split(os.path.join(os.path.dirname(path), include[1].replace("%c", cluster)))
                for match in fnmatch.filter(probe.names(folder), name) if "*" in name else [name]:
                    yield from read(f"{folder}/{match}")
            elif pairs := re.findall(r'(?<!\S)(\w+)\s*=\s*(?:"([^"]*)"|(\S*))', line):
                yield {key.lower(): quoted or bare for key, quoted, bare in pairs}

    return read(path)
