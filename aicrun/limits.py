"""How much aicrun reads at most. Each limit is far above real use, and keeps a wrong file from eating the memory."""

import errno
import os
from pathlib import Path

FILE = 16 << 20  # settings, env files, the site's configuration, control files
SCRIPT = 64 << 20  # a batch script or compose file
REPLY = 256 << 20  # what another program prints


def read(source: str | Path | int, most: int = FILE, *, flags: int = 0) -> bytes:
    """A path, or an open descriptor. Beyond the limit this raises an OSError that names it."""
    descriptor = source if isinstance(source, int) else os.open(source, os.O_RDONLY | flags)
    data = bytearray()
    try:
        while len(data) <= most and (more := os.read(descriptor, 1 << 16)):
            data += more
    except IsADirectoryError as error:
        raise IsADirectoryError(error.errno, error.strerror, str(source)) from None
    finally:
        if not isinstance(source, int):
            os.close(descriptor)
    if len(data) > most:
        name = "the input" if isinstance(source, int) else str(source)
        raise OSError(errno.EFBIG, f"larger than the limit of {most >> 20} MiB", name)
    return bytes(data)


def read_unless_pipe(path: Path) -> bytes:
    """A pipe in the file's place must not keep us waiting. The recall of an NFS client's delegation may."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except BlockingIOError:  # a lease gives this, which no pipe can have
        return read(path)
    try:
        return read(descriptor)
    finally:
        os.close(descriptor)
