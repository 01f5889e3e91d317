"""Which images count as aicrun's own, by its notes."""

import json
import os

import pytest

from aicrun.containers.engine import Engine
from aicrun.containers.images import cache
from aicrun.containers.images.cache import ImageCache
from aicrun.programs import Reply

DOCKER = Engine("docker", ("docker",), {})
ID = "sha256:" + "ab" * 32
# As release 3bf6f8a has written it for the engine below.
RELEASED = {
    "format": 1,
    "image": {"id": ID, "names": ["app:1"], "copy": "1e8797ff2b0b6814"},
    "store": "8ff5ce62967ebe29",
    "host": "node1",
    "is_brought": True,
}


class Daemon:
    def __init__(self):
        self.store, self.removed = "1234 node1 /var/lib/docker\n", []
        self.image = {
            "Id": ID,
            "RepoTags": ["app:1"],
            "GraphDriver": {"Name": "overlay2"},
            "Metadata": {"LastTagTime": "2026-01-01T00:00:00Z"},
        }

    def call(self, verb, *words, **_):
        if verb == "rmi":
            self.removed.append(words[-1])
        return Reply(0, {"info": self.store, "image": json.dumps([self.image]), "ps": "", "rmi": ""}[verb], "")


CHANGES = {
    "nothing": lambda daemon: None,
    "fetched again": lambda daemon: daemon.image.update(Metadata={"LastTagTime": "2026-02-02T00:00:00Z"}),
    "tagged": lambda daemon: daemon.image["RepoTags"].append("theirs:1"),
    "another store": lambda daemon: setattr(daemon, "store", "5678 node2 /var/lib/docker\n"),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("writer", ["this release", "3bf6f8a"])
def test_only_the_very_copy_that_was_brought_is_removed(tmp_path, monkeypatch, writer, change):
    daemon, images = Daemon(), ImageCache(tmp_path)
    monkeypatch.setattr(Engine, "call", daemon.call)
    monkeypatch.setattr(Engine, "api", None)
    monkeypatch.setattr(Engine, "installed", lambda: [DOCKER])
    if writer == "3bf6f8a":
        images.folder.mkdir()
        (images.folder / f"{'ab' * 12}-named-{RELEASED['store']}.json").write_text(json.dumps(RELEASED))
    else:
        images.add(DOCKER, cache.look_up(DOCKER, "app:1"), "named", is_brought=True)
    [note] = images.folder.iterdir()
    os.utime(note, (0, 0))
    CHANGES[change](daemon)
    is_ours = change == "nothing"
    assert images.ours(DOCKER) == ({"ab" * 12} if is_ours else set())
    assert not any(remove() for _, remove in images.unused(60, any_host=True))
    assert daemon.removed == (["app:1"] if is_ours else [])
    assert note.exists() == (change == "another store")
