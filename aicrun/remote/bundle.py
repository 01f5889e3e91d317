"""aicrun and the libraries that it needs on a cluster, as one archive named after its content."""

import functools
import hashlib
import io
import json
import zipfile

from aicrun import packing
from aicrun.remote import protocol

PACKAGES = ("aicrun", "click", "rich", *packing.LIBRARIES)


@functools.cache
def _contents() -> dict[str, bytes]:
    """Read once, so that a reconnect does not depend on the installation."""
    return dict(sorted(item for package in PACKAGES for item in packing.sources(package).items()))


def name() -> str:
    digest = hashlib.sha256()
    for path, data in _contents().items():
        digest.update(b"%s %d\n" % (path.encode(), len(data)) + data)
    return f"bundle-{digest.hexdigest()[:24]}"


def opening(state_dir: str) -> bytes:
    """What the remote Python reads first: its program, then what to look for."""
    program = _contents()["aicrun/remote/bootstrap.py"].decode()
    wanted = {"state": state_dir, "name": name(), "marker": protocol.MARKER.decode()}
    return f"{program!a}\n{json.dumps(wanted)}\n".encode()


def archive() -> bytes:
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as zipped:
        for path, content in _contents().items():
            zipped.writestr(path, content)
    return b"%d\n%s" % (data.tell(), data.getvalue())
