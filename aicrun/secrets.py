"""The one place where secrets are taken out of what goes on to a command, a record or a message."""

import os
import re
from collections.abc import Iterable

REPO_TOKEN, SSH_KEY = "AICRUN_REPO_TOKEN", "AICRUN_SSH_KEY"
# These are compiled when they are first used, which most calls never do.
IN_URL = r"(?<=://)[^/@\s]*:[^/@\s]*@|(?<=https://)[^/@\s]*@|(?<=http://)[^/@\s]*@"
_ASSIGNMENT = r"\b(?![A-Z]+_VISIBLE_DEVICES=)([A-Z][A-Z0-9_]*=)(?:'[^']*'|[^\s,']+)"
_HIDDEN = "***"
_SHORTEST = 4  # a value such as 1 is everywhere, and is no secret

_taken: dict[str, str] = {}
_values: set[str] = set()


def take_variables() -> None:
    """They are meant for aicrun alone. Once out of the environment, nothing that it starts inherits them."""
    for name in (REPO_TOKEN, SSH_KEY):
        if name in os.environ:
            _taken[name] = os.environ.pop(name)
    hide(_taken.values())


def variable(name: str) -> str | None:
    """Any variable, as aicrun was started with it."""
    return _taken.get(name, os.environ.get(name))


def hide(values: Iterable[str]) -> None:
    """From now on, `scrubbed` knows these."""
    _values.update(value.strip() for value in values if len(value.strip()) >= _SHORTEST)


def without_credentials(text: str) -> str:
    return re.sub(IN_URL, "", text)


def scrubbed(text: str) -> str:
    """For the trace, which quotes command lines and other programs' complaints, and gets pasted into bug reports."""
    for value in sorted(_values, key=len, reverse=True):
        text = text.replace(value, _HIDDEN)
    if text.startswith("--export="):  # its names may be in any case, and its values may hold spaces
        return "--export=" + re.sub("=[^,]*", f"={_HIDDEN}", text.removeprefix("--export="))
    return re.sub(_ASSIGNMENT, rf"\1{_HIDDEN}", without_credentials(text))
