"""aicrun and the libraries that it needs on a cluster, as one archive named after its content."""

import functools
import hashlib
import importlib.util
import io
import json
import os
from pathlib import Path

from aicrun.errors import AicrunError
from aicrun.remote import protocol

# Each is pure Python, so the head node's Python need not be the runner's.
PACKAGES = ("aicrun", "click", "rich", "tomli", "h2", "hpack", "hyperframe", "google.protobuf")
_SUFFIXES = (".py", ".toml", ".json")


@functools.cache
def _contents() -> dict[str, bytes]:
    found = {}
    for package in PACKAGES:
        spec = importlib.util.find_spec(package)
        if spec is None or spec.origin is None:
            raise AicrunError(f"{package} is not installed here, so it cannot be sent to the head node.")
        top = os.path.dirname(spec.origin)
        for folder, below, names in os.walk(top):
            below[:] = [name for name in below if name not in ("__pycache__", "tests")]
            for name in (name for name in names if name.endswith(_SUFFIXES)):
                with open(f"{folder}/{name}", "rb") as file:
                    found[f"{package.replace('.', '/')}{folder[len(top) :]}/{name}"] = file.read()
    return dict(sorted(found.items()))


def name() -> str:
    digest = hashlib.sha256()
    for path, data in _contents().items():
        digest.update(b"%s %d\n" % (path.encode(), len(data)) + data)
    return f"bundle-{digest.hexdigest()[:24]}"


def opening(state_dir: str) -> bytes:
    """What the remote Python reads first: its program, then what to look for."""
    program = Path(__file__).with_name("bootstrap.py").read_text()
    wanted = {"state": state_dir, "name": name(), "marker": protocol.MARKER.decode()}
    return f"{program!a}\n{json.dumps(wanted)}\n".encode()


def archive() -> bytes:
    import zipfile

    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as zipped:
        for path, content in _contents().items():
            zipped.writestr(path, content)
    return b"%d\n%s" % (data.tell(), data.getvalue())
