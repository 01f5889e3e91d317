"""Gathering aicrun and its libraries, for a run's own copy or for a head node. All of it is pure Python."""

import importlib.util
import io
import marshal
import os
import zipfile
import zipimport
from importlib.machinery import SourceFileLoader

from aicrun import trace
from aicrun.errors import AicrunError

LIBRARIES = ("tomli", "h11", "h2", "hpack", "hyperframe", "google.protobuf")  # of the processes inside a run
_SUFFIXES = (".py", ".toml", ".json")
_UNCHECKED = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)  # a .pyc that needs no source


def sources(package: str) -> dict[str, bytes]:
    """By their paths below an entry of sys.path."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise AicrunError(f"{package} is not installed here, so it cannot be sent to the head node.")
    top, prefix = os.path.dirname(spec.origin), package.replace(".", "/")
    if isinstance(spec.loader, zipimport.zipimporter):
        inside = os.path.relpath(top, spec.loader.archive)
        with zipfile.ZipFile(spec.loader.archive) as zipped:
            names = [name for name in zipped.namelist() if name.startswith(f"{inside}/") and name.endswith(_SUFFIXES)]
            return {prefix + name.removeprefix(inside): zipped.read(name) for name in names}
    found = {}
    for folder, below, names in os.walk(top):
        below[:] = [name for name in below if name not in ("__pycache__", "tests")]
        for name in (name for name in names if name.endswith(_SUFFIXES)):
            with open(f"{folder}/{name}", "rb") as file:
                found[f"{prefix}{folder.removeprefix(top)}/{name}"] = file.read()
    return found


def archive() -> bytes:
    """aicrun is compiled, since every shim loads it. The libraries are only for when the installed ones have gone."""
    own = sources("aicrun")
    libraries = {"google/": b""}  # a namespace is found only by an entry of its own
    for package in LIBRARIES:
        with trace.ignoring(AicrunError, ImportError):
            libraries |= sources(package)
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as zipped:
        for name, content in sorted(own.items()):
            zipped.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 1)
            if name.endswith(".py"):
                zipped.writestr(zipfile.ZipInfo(f"{name}c"), _compiled(name, content))
        for name, content in sorted(libraries.items()):
            zipped.writestr(zipfile.ZipInfo(f"libraries/{name}"), content, zipfile.ZIP_DEFLATED, 1)
    return data.getvalue()


def _compiled(name: str, source: bytes) -> bytes:
    """From Python's own cache, where there is one."""
    path = os.path.join(os.path.dirname(os.path.dirname(__file__)), name)
    code = SourceFileLoader(name, path).get_code(name) if os.path.isfile(path) else compile(source, path, "exec")
    return _UNCHECKED + marshal.dumps(code)
