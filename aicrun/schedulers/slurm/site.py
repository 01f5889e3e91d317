"""Finding and reading Slurm's configuration files, as an unprivileged user."""

import fnmatch
import os
import re
from collections.abc import Iterator

from aicrun.errors import AicrunError, Refusal
from aicrun.probe import Probe
from aicrun.schedulers import hostlist

_MAX_FILES = 200
_FOLDERS = ("/etc/slurm", "/etc/slurm-llnl", "/usr/local/etc", "/run/slurm/conf")  # the last is configless


def slurm_conf(probe: Probe) -> str | None:
    """Return the path of slurm.conf, if there is one."""

    def candidates() -> Iterator[str]:
        yield probe.var("SLURM_CONF") or ""
        yield from (f"{folder}/slurm.conf" for folder in _FOLDERS)
        if scontrol := probe.find("scontrol"):
            yield os.path.normpath(f"{probe.resolve(scontrol)}/../../etc/slurm.conf")

    return next((path for path in candidates() if path and probe.exists(path)), None)


def client_files(probe: Probe) -> Iterator[str]:
    """Yield what Slurm's commands need besides the system's folders: their installation, configuration and sockets."""
    yield from ("/run/munge", "/run/slurm")
    if scontrol := probe.find("scontrol"):
        yield from (os.path.normpath(f"{probe.resolve(scontrol)}/../../{name}") for name in ("bin", "lib", "lib64"))
    if conf := slurm_conf(probe):
        yield from (conf, os.path.dirname(probe.resolve(conf)))
        for line in lines(probe, conf):
            yield from line.get("plugindir", "").split(":")
            yield from map(os.path.dirname, re.findall(r"/[^,]+", line.get("authinfo", "")))


def lines(probe: Probe, path: str, cluster: str = "") -> Iterator[dict[str, str]]:
    """Yield each line's Key=value pairs, in order and with lower-case keys. Include is followed."""
    opened = 0

    def read(file: str) -> Iterator[dict[str, str]]:
        nonlocal opened
        if (opened := opened + 1) > _MAX_FILES:
            raise Refusal(f"{path} includes more than {_MAX_FILES} files. Does {file} include itself?")
        source = re.sub(r"(?<!\\)#.*", "", probe.read(file))
        for line in re.sub(r"\\[ \t]*\n", "", source).splitlines():
            if include := re.match(r'\s*include\s+"?([^\s"]+)', line, re.IGNORECASE):
                folder, name = os.path.split(os.path.join(os.path.dirname(path), include[1].replace("%c", cluster)))
                matches = fnmatch.filter(probe.names(folder), name) if "*" in name else [name]
                for match in matches:
                    yield from read(f"{folder}/{match}")
            elif pairs := re.findall(r'(?<!\S)(\w+)\s*=\s*(?:"([^"]*)"|(\S*))', line):
                yield {key.lower(): quoted or bare for key, quoted, bare in pairs}

    return read(path)


def node(probe: Probe, name: str, cluster: str) -> dict[str, str]:
    """Return NodeHostName and Gres as slurm.conf has them, in scontrol's words, or nothing if it does not tell."""
    try:
        # One question, so that a snapshot holds the answer and not the site's files.
        return probe.ask(f"slurm.conf on node {name}", lambda: _node(Probe(), name, cluster))
    except (AicrunError, OSError):
        return {}


def constrains_devices(probe: Probe, cluster: str) -> bool:
    """Return whether the files say that Slurm confines a job to its devices."""
    try:
        return probe.ask("ConstrainDevices", lambda: _constrains(Probe(), "devices", cluster))
    except (AicrunError, OSError):
        return False


def constrained_resources(probe: Probe) -> list[str]:
    """Return those of "cores" and "memory" to which the files say that Slurm confines a job."""
    try:
        return [word for word, key in (("cores", "cores"), ("memory", "ramspace")) if _constrains(probe, key)]
    except (AicrunError, OSError):
        return []


def _constrains(probe: Probe, what: str, cluster: str = "") -> bool:
    conf, key = slurm_conf(probe), f"constrain{what}"
    if conf is None or not any("cgroup" in line.get("taskplugin", "") for line in lines(probe, conf, cluster)):
        return False
    found = lines(probe, os.path.join(os.path.dirname(conf), "cgroup.conf"), cluster)
    return [line[key].lower() for line in found if key in line][-1:] == ["yes"]


def _node(probe: Probe, name: str, cluster: str) -> dict[str, str]:
    conf = slurm_conf(probe)
    if conf is None:
        return {}
    default_gres = ""
    for line in lines(probe, conf, cluster):
        names = hostlist.expand(line.get("nodename", ""))
        if line.get("nodename", "").upper() == "DEFAULT":
            default_gres = line.get("gres", default_gres)
        elif name in names:
            hosts = hostlist.expand(line.get("nodehostname", "")) or names
            host = hosts[0] if len(hosts) == 1 else dict(zip(names, hosts, strict=False)).get(name, "")
            return {"NodeHostName": host, "Gres": line.get("gres", default_gres)}
    return {}
