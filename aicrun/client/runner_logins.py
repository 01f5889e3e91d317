"""Choose the logins that go with a run or step: the variable's, and this machine's for the registries it names."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from aicrun import fs, trace
from aicrun.containers import registries
from aicrun.containers.registries import HUB, Logins

_LONGEST_FILE, _MOST_FILES = 1 << 20, 100
_READ_BY_ENGINES = ("Dockerfile", "compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
_PULLING = r"(?m)(?:\b(?:docker|podman) +(?:\w+ +)?(?:run|pull|create)\b|^FROM |^ +image: |docker://)(.*)"
_WITH_REGISTRY = r"""(?:^|[\s"'])(?:[\w-]+[.:][\w.:-]*\w|localhost|\$\{?\w+\}?)/|\$\{?\w*IMAGE"""


def needed(named: Iterable[str], command: Sequence[str], env: Mapping[str, str], folder: str = ".") -> Logins:
    """Return the logins for these registries, and for any that the command names. `env` is what travels with it."""
    found = registries.of_variable()
    configs = [registries.parse_config(os.environ.get("DOCKER_AUTH_CONFIG", ""))]
    configs += map(registries.read_config, registries.config_files(os.environ))
    if known := {registries.host_of(key) for config in configs for key in (*config["auths"], *config["credHelpers"])}:
        wanted = {*map(registries.host_of, named), *named_in(_sources(command, env, folder), known)}
        for registry in sorted(wanted & known - found.keys()):
            if login := next(filter(None, (registries.look_up(config, registry) for config in configs)), None):
                found[registry] = login
    registries.hide(found)
    return found


def named_in(source: str, known: Iterable[str]) -> Iterator[str]:
    """Yield those of the known registries that a script names. A line that pulls and names none means Docker's own."""
    pulls = re.findall(_PULLING, source.replace("\\\n", " "))
    for registry in known:
        is_implied = registry == HUB and not all(re.search(_WITH_REGISTRY, line) for line in pulls)
        if is_implied or re.search(rf"(?i)(?<![\w.-]){re.escape(registry)}(?![\w.:-])", source):
            yield registry


def _sources(command: Sequence[str], env: Mapping[str, str], folder: str) -> str:
    """Return the command, the files here that it names, and the values of the variables that those name."""
    source = " ".join(command)
    names = list(dict.fromkeys(re.findall(r"[\w./-]+", source)))[: 10 * _MOST_FILES]
    source += _contents(folder, names)
    source += (
        _contents(folder, _READ_BY_ENGINES) if re.search(r"\b(docker|podman).*\b(build|compose)\b", source) else ""
    )
    words = set(re.findall(r"\w+", source))
    return "\n".join([source, *(value for name, value in env.items() if name in words)])


def _contents(folder: str, names: Iterable[str]) -> str:
    found = []
    for path in [path for name in names if os.path.isfile(path := Path(folder, name))][:_MOST_FILES]:
        with trace.ignoring(OSError):  # What is too large, or closed, is no script of this run.
            found.append("\n" + os.fsdecode(fs.read(path, _LONGEST_FILE)))
    return "".join(found)
