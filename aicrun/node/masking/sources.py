"""The text that a command is made of: its own words and its scripts, without comments.

A shell script or Makefile is followed into the scripts that it names. A Python file is read, and leads no further.
"""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from aicrun import programs, trace
from aicrun.containers import shims

_MOST_BYTES = 1 << 20
_FEW_WORDS = 10
SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh")
_SUFFIXES = (".sh", ".bash", ".csh", ".env", ".mk", ".sbatch", ".slurm", ".py")
_MAKEFILES = ("Makefile", "makefile", "GNUmakefile")
_IMPLIED = {"make": _MAKEFILES, "MAKE": _MAKEFILES, "pytest": ("conftest.py", "tests/conftest.py")}
# These count by name, since a script may put them on PATH only once it runs.
_PYTHON = r"(?i)(python|pip)[\d.]*|.*\.py|pytest|torchrun|ray|vllm|uvx?|tox|conda|activate"
# A site's wrapper round one of these is no part of the command, whatever it is written in.
_NOT_READ = ("aicrun", *shims.CONTAINER_PROGRAMS, *shims.SCHEDULER_PROGRAMS, *shims.QUERYING_PROGRAMS)
_WORD = r"\$\w+|[\w./~+-][\w./~+@-]*"
# Group 1 is what stays. Quotes end with their line, or one apostrophe in a here-document would upset the rest.
_QUOTED = r"""\\.|'[^'\n]*'|"(?:\\.|[^"\\\n])*\""""
_SHELL_COMMENT = rf"({_QUOTED})|(?:(?<![^\s;&|(])|(?<=\t@))#.*"
_TRIPLE_QUOTED = r"""(?s:'''.*?'''|\"\"\".*?\"\"\")"""
_PYTHON_COMMENT = rf"(?m)^[ \t]*r?{_TRIPLE_QUOTED}|({_TRIPLE_QUOTED}|{_QUOTED})|#.*"


class Sources(NamedTuple):
    text: str
    runs_python: bool


def read(command: Sequence[str]) -> Sources:
    """Return the text of the command and its scripts, and whether it may run Python."""
    if programs.command_of_myself(command):
        return Sources("", runs_python=False)
    line = " ".join(re.sub(_SHELL_COMMENT, r"\1", word) if "#" in word else word for word in command)
    texts, words, seen = [line], _words(line), set[str]()
    # A shell that takes its commands from its input may run anything.
    reads_input = os.path.basename(command[0]) in SHELLS and all(word[:1] == "-" for word in command[1:])
    runs_python = reads_input or _names_python(words)
    # A path with a space or the like in it is whole only among the command's own words.
    paths = [*(word for word in command[:3] if not re.fullmatch(_WORD, word)), *_scripts_among(words, ".")]
    for path in paths:  # it grows meanwhile
        if path in seen:
            continue
        seen.add(path)
        if not (text := _read(path)):
            continue
        if path.endswith(".py") or re.match(r"#!.*python", text):
            runs_python = True
            texts.append(re.sub(_PYTHON_COMMENT, r"\1", text))
        else:
            texts.append(re.sub(_SHELL_COMMENT, r"\1", text))
            words = _words(texts[-1])
            runs_python = runs_python or _names_python(words)
            paths += _scripts_among(words, os.path.dirname(path))
    return Sources("\n".join(texts), runs_python)


def _words(text: str) -> list[str]:
    """Split shell text. A variable that is not set yet, as in $DIR/env.sh, comes apart from what follows it."""
    text = re.sub(r"(?m)(^|[;&|]|-c|then|do)[ \t]*\.[ \t]", " source ", text)
    return re.findall(_WORD, os.path.expandvars(text))


def _names_python(words: Sequence[str]) -> bool:
    return any(re.fullmatch(_PYTHON, os.path.basename(word.lstrip("$"))) for word in set(words))


def _scripts_among(words: Sequence[str], folder: str) -> Iterator[str]:
    """Yield the paths that these words may mean: here, beside their script, where it goes by `cd`, or on PATH."""
    folders, before = dict.fromkeys([".", folder]), ""
    for word in words:
        name = os.path.basename(word)
        if before in ("cd", "-C"):
            folders[word] = folders[word.lstrip("/")] = None
        elif word[0] == "-" or word == "pipefail":
            before = word if word in ("-C", "-m") else before
            continue
        elif before == "-m":  # a module that Python runs as its script
            module = word.replace(".", "/")
            yield from (os.path.join(start, module + end) for start in folders for end in (".py", "/__main__.py"))
        elif name not in _NOT_READ:
            is_script = word.endswith(_SUFFIXES) or before in (*SHELLS, "source", "make")
            if is_script or "/" in word:
                places = (os.path.expanduser(word), *(os.path.join(start, word.lstrip("/")) for start in folders))
                yield from (os.path.normpath(path) for path in places if is_script or os.access(path, os.X_OK))
            if "/" not in word and (len(words) < _FEW_WORDS or word in _names_on(os.environ.get("PATH", os.defpath))):
                yield programs.find(word) or ""
        before = name
    for name in _IMPLIED.keys() & set(map(os.path.basename, words)):
        yield from (os.path.normpath(os.path.join(start, file)) for start in folders for file in _IMPLIED[name])
    for at in (at for at, word in enumerate(words) if os.path.basename(word) == "pytest"):
        for target in (PurePath(word) for word in words[at + 1 : at + _FEW_WORDS] if word[0] != "-"):
            yield from (os.path.join(folder, "conftest.py") for folder in (target, *target.parents))


@functools.cache
def _names_on(path: str) -> set[str]:
    """List the folders of PATH once, which costs a file server less than a look for each of many words."""
    names: set[str] = set()
    for folder in path.split(":"):
        with trace.ignoring(OSError):
            names.update(os.listdir(folder))
    return names


def _read(path: str) -> str:
    """Return the text of a plain text file, or else nothing. Reading a pipe would take its data from the command."""
    with trace.ignoring(OSError, ValueError):
        if os.path.isfile(path) and os.path.getsize(path):
            with open(path, "rb") as file:
                start = file.read(512)
                return "" if b"\0" in start else os.fsdecode(start + file.read(_MOST_BYTES))
    return ""
