"""The one place where secrets are taken out of what goes on to a command, a record or a message."""

import os
import re
from collections.abc import Iterable

REPO_TOKEN, SSH_KEY = "AICRUN_REPO_TOKEN", "AICRUN_SSH_KEY"
# These are compiled when they are first used, which most calls never do.
IN_URL = r"(?<=://)[^/@\s:]*:[^/@\s]*@|(?<=https://)[^/@\s]*@|(?<=http://)[^/@\s]*@"
_ASSIGNMENT = r"\b(?![A-Z]+_VISIBLE_DEVICES=)([A-Z][A-Z0-9_]*=)(?:'[^']*'|[^\s,']+)"
_HIDDEN = "***"
_SHORTEST = 4  # a value such as 1 is everywhere, and is no secret
_TELLING = ("TOKEN=", "SECRET", "PASSW", "CREDENTIAL", "_KEY=", "_PAT=", "APIKEY=")
_SHORTEST_GUESSED, _MOST_ASSIGNED = 8, 100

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
    """From now on, `masked` knows these. A log may show a key line by line."""
    lines = (line.strip() for value in values for line in value.splitlines())
    _values.update(line for line in lines if len(line) >= _SHORTEST)


def without_credentials(text: str) -> str:
    return re.sub(IN_URL, "", text) if "@" in text else text


def command_without(words: Iterable[str]) -> tuple[str, ...]:
    """For a record, where a command is only ever shown."""
    hide_variables()
    words = tuple(words)
    for word in words:
        learn_from(word)
    return tuple(_without_exports(masked(word)) for word in words)


def learn_from(script: str) -> None:
    """The values that it gives to variables whose names say that they are secrets."""
    hide(value for _, value in _telling_assignments(script) if _could_be_secret(value))


def _telling_assignments(text: str) -> list[tuple[str, str]]:
    found = re.findall(r"""\b(\w{1,100})=["']?([^\s"',;]+)""", text) if "=" in text else []
    return [(name, value) for name, value in found if _is_telling(name)]


def _is_telling(name: str) -> bool:
    return any(word in f"{name.upper()}=" for word in _TELLING)


def _could_be_secret(value: str) -> bool:
    return len(value) >= _SHORTEST_GUESSED and not value.startswith(("/", "$"))


def _without_exports(word: str) -> str:
    """The names in --export may be in any case, and its values may hold spaces."""
    if not word.startswith("--export="):
        return word
    return "--export=" + re.sub("=[^,]*", f"={_HIDDEN}", word.removeprefix("--export="))


def hide_variables(forwarded: Iterable[str] = ()) -> None:
    """Those that --env has named, and any whose name says that it is a secret."""
    hide(os.environ.get(name, "") for name in forwarded)
    hide(os.environ[name] for name in os.environ if _is_telling(name) and _could_be_secret(os.environ[name]))


def masked(text: str) -> str:
    """Without the secrets that this process knows, or that the text itself gives away as in HF_TOKEN=value."""
    assigned = {value for _, value in _telling_assignments(text) if _could_be_secret(value)}
    for value in sorted(_values | set(sorted(assigned)[:_MOST_ASSIGNED]), key=len, reverse=True):
        text = text.replace(value, _HIDDEN)
    return without_credentials(text)


def scrubbed(text: str) -> str:
    """For the trace, which quotes command lines and other programs' complaints, and gets pasted into bug reports."""
    text = _without_exports(masked(text))
    return re.sub(_ASSIGNMENT, rf"\1{_HIDDEN}", text)
