"""Pointing a virtual environment that was made in an earlier worktree, and cached since, at the present one.

Such an environment holds its own path. Activating it would put a folder that is gone on PATH, and so in silence give
the node's Python.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from aicrun import fs
from aicrun.worktrees.worktree import Worktree

_HOLD_PATHS = ("bin/*", "lib/*/site-packages/*.pth", "lib/*/site-packages/__editable__*.py")
_LARGEST_SCRIPT = 1 << 20


def relocate(tree: Worktree, names: Iterable[str]) -> None:
    """Rewrite the environments among these names of the checkout. One that was made anywhere else stays as it is."""
    here = os.fsencode(tree.path)
    any_worktree = re.compile(re.escape(os.path.dirname(here)) + rb"""/[^/\s'"]+(?=/)""")
    for venv in ((tree.checkout / name).parent for name in names if name.endswith("/pyvenv.cfg")):
        if earlier := set(any_worktree.findall(_text(venv / "bin/activate", venv))) - {here}:
            for path in (path for pattern in _HOLD_PATHS for path in venv.glob(pattern)):
                text = _text(path, venv)
                if (moved := text.replace(min(earlier), here)) != text:
                    fs.publish(path, moved, path.stat().st_mode & 0o777)


def _text(path: Path, venv: Path) -> bytes:
    """Return the content of a text file of the environment, and nothing for a program or what a link leads to."""
    if not path.is_file() or path.resolve() != venv.resolve() / path.relative_to(venv):
        return b""
    content = path.read_bytes() if path.stat().st_size <= _LARGEST_SCRIPT else b""
    return b"" if b"\0" in content else content
