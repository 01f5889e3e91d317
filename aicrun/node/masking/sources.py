"""The text that a command is made of: its own words, the scripts that they name, and those that these name."""

import os
import re
from collections.abc import Iterator, Sequence

from aicrun import programs, trace

_MOST_FILES, _MOST_LOOKS, _MOST_BYTES = 32, 128, 1 << 20
_SCRIPT_NAME = r"[\w./-]*\w\.(?:sh|bash|csh|py|pl|env|mk|sbatch|slurm)\b|\./[\w./-]+"
_FOLDER = r"""\bcd\s+["']?(?:\$\S+?/)?([\w./-]+)"""
_MODULE = r"(?m)(?:\s-m\s+|^\s*(?:import|from)\s+\.?)(\w[\w.]*)(?:\s+import\s+(\w+))?"


def text_of(command: Sequence[str]) -> str:
    texts = [" ".join(command)]
    paths = [programs.find(command[0]) or "", *command[1:3]]  # a script, or an interpreter's
    if os.path.basename(command[0]) == "make":
        paths.append("Makefile")
    paths += _named_in(texts[0], ".")
    seen: set[str] = set()
    for path in paths:  # it grows meanwhile
        if len(texts) > _MOST_FILES or len(seen) > _MOST_LOOKS:
            break
        if path not in seen:
            seen.add(path)
            if text := _read(path):
                texts.append(text)
                paths += _named_in(text, os.path.dirname(path) or ".")
    return "\n".join(texts)


def _named_in(text: str, folder: str) -> Iterator[str]:
    """What follows a variable, as in $DIR/env.sh, may lie here, beside the script, or where that goes by `cd`."""
    folders = dict.fromkeys([".", folder, *re.findall(_FOLDER, text)[:3]])
    for word in text.split() if "." in text else ():
        if "." in word and (found := re.search(_SCRIPT_NAME, word[-200:])):
            name = found[0].partition("/")[2] if "$" in word else found[0]
            yield from (os.path.normpath(os.path.join(start, name)) for start in folders)
    if "import " in text or " -m " in text:
        for start in folders:
            yield from _modules_in(text, start)


def _modules_in(text: str, folder: str) -> Iterator[str]:
    """Only those of this folder, so that installed libraries cost no look."""
    with trace.ignoring(OSError):
        present = {name.removesuffix(".py") for name in os.listdir(folder)}
        for module, member in re.findall(_MODULE, text):
            if module.partition(".")[0] in present:
                path = os.path.normpath(os.path.join(folder, *module.split(".")))
                yield from (f"{path}.py", f"{path}/__init__.py", f"{path}/{member or '__main__'}.py")


def _read(path: str) -> str:
    """Empty for anything but a plain text file. Reading a pipe would take its data from the command."""
    with trace.ignoring(OSError, ValueError):
        if os.path.isfile(path) and not path.startswith(("/dev/std", "/dev/fd/", "/proc/")):
            with open(path, "rb") as file:
                start = file.read(512)
                return "" if b"\0" in start else os.fsdecode(start + file.read(_MOST_BYTES))
    return ""
