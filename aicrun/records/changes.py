"""The kernel's word that a folder has changed. It knows only of what this host has written.

This is dnotify. With inotify each run would use up some of the 128 instances that all of a user's programs share.
"""

import contextlib
import fcntl
import os
import signal
import struct
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from aicrun import trace

_F_SETOWN_EX, _F_OWNER_TID = 15, 0
_SIGNAL = signal.SIGURG  # one that goes astray is ignored
_NAMES, _CONTENTS = fcntl.DN_ATTRIB | fcntl.DN_CREATE | fcntl.DN_RENAME, fcntl.DN_MODIFY
_LEAST_GAP = 0.01


@contextlib.contextmanager
def reported(folder: Path, action: Callable[[], None], *, contents: bool) -> Iterator[None]:
    """Calls `action` from a thread. Where the kernel or the file system cannot do this, it is never called."""
    is_over = threading.Event()

    def listen() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with trace.ignoring(OSError), _directed_to_this_thread(folder) as descriptor:
            while not is_over.is_set():
                fcntl.fcntl(descriptor, fcntl.F_NOTIFY, _NAMES | _CONTENTS if contents else _NAMES)
                action()  # each request is good for one signal, so this also covers what came before it was renewed
                time.sleep(_LEAST_GAP)
                signal.sigwait([_SIGNAL])

    threading.Thread(target=listen, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


@contextlib.contextmanager
def _directed_to_this_thread(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.fcntl(descriptor, _F_SETOWN_EX, struct.pack("ii", _F_OWNER_TID, threading.get_native_id()))
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, _SIGNAL)
        yield descriptor
    finally:
        os.close(descriptor)
