"""Packing aicrun and its libraries into the one archive that runs work from, and that a runner sends to a head node."""

import binascii
import functools
import hashlib
import importlib.util
import io
import marshal
import os
import zipfile
import zipimport
from collections.abc import Callable, Mapping
from importlib.machinery import SourceFileLoader
from typing import NamedTuple

from aicrun import trace, waiting

_LIBRARIES = ("click", "google.protobuf", "h11", "h2", "hpack", "hyperframe", "pathspec", "psutil", "rich", "tomli")
_SUFFIXES = (".py", ".toml", ".json")
_UNCHECKED = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)  # a .pyc that needs no source


class File(NamedTuple):
    """A source file of aicrun or of a library."""

    content: bytes
    origin: str = ""  # its path, if it is not from an archive


@functools.cache
def sources() -> dict[str, File]:
    """Return the files by their names in the archive. They are read once, so a reconnect needs no installation."""
    found = {"google/": File(b"")}  # a namespace package is found only by an entry of its own
    for package in ("aicrun", *_LIBRARIES):
        with trace.ignoring(ModuleNotFoundError):  # whatever needs a missing library says so
            found |= _files_of(package)
    return dict(sorted(found.items()))


def digest() -> str:
    """Return the name of the sources, which is the same wherever they are installed."""
    hashed = hashlib.sha256()
    for name, file in sources().items():
        hashed.update(b"%s %d\n%s" % (name.encode(), len(file.content), file.content))
    return hashed.hexdigest()[:24]


def for_sending() -> bytes:
    """Return the sources as a zip file. The head node may have another Python, so it compiles them itself."""
    return _zipped({name: file.content for name, file in sources().items()})


def compiled(on_progress: Callable[[], None] = waiting.note_progress) -> bytes:
    """Return a CRC-32, followed by a zip file of the sources and their byte code. A zip may begin with anything."""
    contents = {}
    for name, file in sources().items():
        contents[name] = file.content
        if name.endswith(".py"):
            contents[f"{name}c"] = _byte_code(name, file)
        on_progress()
    archive = _zipped(contents)
    return binascii.crc32(archive).to_bytes(4, "big") + archive


def _files_of(package: str) -> dict[str, File]:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(package)
    prefix = package.replace(".", "/")
    suffixes = (*_SUFFIXES, ".so") if package == "psutil" else _SUFFIXES  # the others also work as pure Python
    if isinstance(spec.loader, zipimport.zipimporter):
        with zipfile.ZipFile(spec.loader.archive) as zipped:
            names = [name for name in zipped.namelist() if name.startswith(f"{prefix}/") and name.endswith(suffixes)]
            return {name: File(zipped.read(name)) for name in names}
    found, top = {}, os.path.dirname(spec.origin)
    for folder, below, names in os.walk(top):
        below[:] = [name for name in below if name not in ("__pycache__", "tests")]
        for path in (f"{folder}/{name}" for name in names if name.endswith(suffixes)):
            with open(path, "rb") as file:
                found[prefix + path.removeprefix(top)] = File(file.read(), path)
    return found


def _byte_code(name: str, file: File) -> bytes:
    """Compile a file, or take its code from Python's own cache."""
    code = SourceFileLoader(name, file.origin).get_code(name) if file.origin else compile(file.content, name, "exec")
    return _UNCHECKED + marshal.dumps(code)


def _zipped(contents: Mapping[str, bytes]) -> bytes:
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as zipped:
        for name, content in contents.items():
            is_hot = name.startswith("aicrun/") and name.endswith(".pyc")  # every call of a shim loads these
            zipped.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_STORED if is_hot else zipfile.ZIP_DEFLATED, 1)
    return data.getvalue()
