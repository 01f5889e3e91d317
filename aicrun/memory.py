"""Files that have no name, and go with their last descriptor."""

import os


def new_file(label: str) -> int:
    """Its descriptor. A Python that was built for old systems, as conda's is, lacks memfd_create."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(label)
    import tempfile

    with tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as file:
        return os.dup(file.fileno())
