"""Keep buildx's builders apart from the gate. They outlive a job, and buildx saves the address at which it made one."""

import itertools
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from aicrun import fs, trace
from aicrun.containers.engine import config_folder
from aicrun.containers.gate import address

_BUILDING = {"build", "b", "bake", "f", "prune"}


def saves_address(words: Sequence[str]) -> bool:
    """Return whether a command line that begins with this verb must go to the engine's own address."""
    operands = [word for before, word in itertools.pairwise(words) if word[:1] != "-" and before != "--builder"]
    return words[:1] == ["context"] or (words[:1] in (["buildx"], ["builder"]) and not _BUILDING & set(operands[:1]))


def is_builder(name: str) -> bool:
    """Return whether this names a container of BuildKit. That is privileged, but gives no device to what it builds."""
    return name.lstrip("/").startswith("buildx_buildkit_")


def chosen(env: Mapping[str, str], endpoint: str) -> str:
    """Return the builder of `buildx use`.

    That choice is saved for one address, and forgotten if buildx meets another.
    """
    with trace.ignoring(OSError, ValueError, AttributeError):  # None has been chosen.
        current = json.loads(fs.read(f"{_folder(env)}/current"))
        return str(current.get("Name") or "") if current.get("Key") == endpoint else ""
    return ""


def mend(env: Mapping[str, str], endpoint: str, chosen_before: str = "") -> None:
    """Put the engine's address wherever a buildx that has passed the shims by has saved a gate's."""
    folder = _folder(env)
    with trace.ignoring(OSError):  # Most users have no builder.
        for name in ["current", *(f"instances/{name}" for name in os.listdir(f"{folder}/instances"))]:
            with trace.ignoring(OSError):  # buildx may have removed it, and the next exec tries again.
                saved = fs.read(f"{folder}/{name}").decode(errors="surrogateescape")
                mended, count = re.subn(address.PATTERN, lambda _: endpoint, saved)
                if name == "current":
                    mended = mended.replace('"Name":""', f'"Name":{json.dumps(chosen_before)}')
                if count:
                    fs.publish_with_folder(Path(folder, name), os.fsencode(mended), 0o600)


def _folder(env: Mapping[str, str]) -> str:
    return env.get("BUILDX_CONFIG") or f"{config_folder(env)}/buildx"
