"""A file appears whole or not at all: it is written under a hidden name, then renamed or linked into place."""

import os
from pathlib import Path

from aicrun import trace


def publish(path: Path, data: bytes, mode: int | None = None, *, replace: bool = True) -> bool:
    """Without `replace` the first writer wins, and the others get False. Without `mode` the umask decides."""
    draft = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
    try:
        with open(draft, "wb") as file:
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            file.write(data)
        (os.replace if replace else os.link)(draft, path)
    except FileExistsError:
        return draft.stat().st_nlink == 2  # a request that NFS had to repeat finds its own link in the way
    finally:
        with trace.ignoring(OSError):
            draft.unlink(missing_ok=True)
    return True


def publish_with_folder(path: Path, data: bytes, mode: int, *, replace: bool = True) -> None:
    """For a file whose folder is new, or may have been purged."""
    if not os.path.isdir(path.parent):
        os.makedirs(path.parent, exist_ok=True)
    publish(path, data, mode, replace=replace)
