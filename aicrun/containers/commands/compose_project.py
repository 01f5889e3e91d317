"""What a compose project and its volumes are called on an engine that others use too.

Each keeps its own name unless somebody else holds that, and a job stays with the name that it has got.
"""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from aicrun import text
from aicrun.containers import labels, memos, neighbours, resources
from aicrun.containers.engine import Container, Engine
from aicrun.containers.gate.names import COMPOSE_PROJECT
from aicrun.containers.owner import Owner
from aicrun.containers.request import Volume
from aicrun.containers.resources import Resource
from aicrun.errors import Clash

# Creating a volume is the one step that any user can take on an engine, and that only the first one wins.
_CLAIM = "aicrun-project-"
_FOLDER, _VOLUME = f"{COMPOSE_PROJECT}.working_dir", "com.docker.compose.volume"


class _Worktree(NamedTuple):
    path: str


def worktree_of(folder: str, owner: Owner) -> str:
    """Return the run's worktree if the folder lies in it, and else nothing."""
    own = owner.record and owner.record.try_read("worktree", _Worktree)  # exec has not set the variable for itself.
    worktree = own.path if own else os.environ.get("AICRUN_WORKTREE", "")
    return worktree if worktree and Path(folder).resolve().is_relative_to(Path(worktree).resolve()) else ""


class Project:
    """`given` is its name as its files have it. `name` is the one that `take_name` has got for it."""

    def __init__(self, given: str, folder: str, engine: Engine, owner: Owner, *, detaches: bool) -> None:
        self.given = self.name = given
        self.folder, self.engine, self.owner = os.path.realpath(folder), engine, owner
        self.marks = owner.labels_for(None, detaches=detaches)
        self.marks.pop(labels.FENCED, None)
        self.containers: list[Container] = []  # the job's own
        self.worktree = worktree_of(folder, owner)

    def take_name(self) -> None:
        owner = self.owner
        names = [self.given, *(f"{self.given}-{scope}" for scope in reversed(owner.context.scopes))]
        chosen = [name for name in names if owner.memos.has(f"project {name}")]
        for name in chosen[:1] or names:
            if (holder := self._holder(name, is_chosen=bool(chosen)) or self._claim(name)) is None:
                break
        else:
            raise Clash(
                f"{holder} has taken the compose project {name} since this job last used it.",
                "Give the project a name of its own: COMPOSE_PROJECT_NAME=NAME-$SLURM_JOB_ID",
            )
        self.name = name
        owner.memos.add(f"project {name}", self.marks)
        owner.memos.add(memos.COMPOSE_BY_NAME)
        if name != self.given and not chosen:
            self._hide_namesakes()
            advice = "Run later compose commands under exec too, or with -p."
            owner.note_once(name, f"the compose project {self.given} is taken on this node, so ours is {name}.", advice)

    def _holder(self, name: str, *, is_chosen: bool) -> str | None:
        """Return who else has a project of this name, if anybody has."""
        owner, label = self.owner, f"{COMPOSE_PROJECT}={name}"
        found = self.engine.containers(label)
        self.containers = [container for container in found if owner.is_own(container.labels)]
        others = [c.labels for c in found if c not in self.containers and not neighbours.reclaim(self.engine, c, owner)]
        if owner.gate and is_chosen:  # The script itself may have added some, and the gate spares them in any case.
            others = [marks for marks in others if labels.SCOPE in marks]
        if not owner.gate:  # Nothing else would keep `down` from removing these.
            networks = resources.labelled(self.engine, "network", label)
            others += [network.labels for network in networks if not owner.is_own(network.labels)]
        if author := owner.memos.other_author(f"project {name}"):
            others.append(author)
        return labels.owner(others[0]) if others else None

    def _claim(self, name: str) -> str | None:
        """Hold the name until this exec's containers go. Return who has been quicker, if anybody has."""
        owner, engine, claim = self.owner, self.engine, _CLAIM + name
        found = resources.find(engine, "volume", [claim])
        if found and owner.is_foreign(found[0].labels) and labels.has_ended(found[0].labels, owner.context.settings):
            engine.call("volume", "rm", claim)
            found = []
        if not found:
            owner.before_create(engine, gpus=False, networks=True)
            engine.call("volume", "create", *labels.as_options(self.marks | {labels.STACK: self.given}), claim)
            found = resources.find(engine, "volume", [claim])
        return next((labels.owner(volume.labels) for volume in found if not owner.is_own(volume.labels)), None)

    def _hide_namesakes(self) -> None:
        """Keep names such as NAME-db-1 and NAME_default from leading the job into the other project."""
        label = f"{COMPOSE_PROJECT}={self.given}"
        for container in self.engine.containers(label):
            neighbours.hide(container, self.owner)
        for network in resources.labelled(self.engine, "network", label):
            self.owner.memos.add(network.removal)

    def use_volume(self, key: str, volume: Volume) -> str:
        """Create the volume if it is missing, and return the name that it has for this job."""
        owner, marks = self.owner, labels.kept(self.marks)
        if volume.name == f"{self.given}_{key}":
            volume = volume._replace(name=next(self._names_of(key))[0])
            if self.worktree:
                owner = owner.of_worktree()
                owner.before_create(self.engine, gpus=False, networks=True)
                marks = self.marks | owner.context.labels | {labels.SCOPE: self.marks[labels.SCOPE]}
            elif volume.name != f"{self.given}_{key}":
                said = f"the volume {self.given}_{key} is taken on this node, so ours is {volume.name}."
                owner.note_once(volume.name, said)
        marks |= {COMPOSE_PROJECT: self.given, _VOLUME: key}
        resources.use_volumes(self.engine, [volume], marks, owner)
        return volume.name

    def removable_volumes(self, names: Mapping[str, str]) -> list[str]:
        """Return what `down -v` may remove. `names` has the volumes' names by their keys, as the files give them."""
        found = [name for container in self.containers for name in resources.anonymous_volumes(container)]
        for key, name in names.items():
            if name == f"{self.given}_{key}":
                volumes = (volume for _, volume in self._names_of(key))
            else:
                volumes = (volume for volume in resources.find(self.engine, "volume", [name]))
            # If one is spared, the job goes on to the next name, and must not find old data there either.
            first = next((volume for volume in volumes if not (volume and self._passes_over(volume))), None)
            found += [first.name] if first else []
        return found

    def _passes_over(self, volume: Resource) -> bool:
        """Return whether `down -v` must spare it. Later jobs in this folder then take it for removed too."""
        is_spared = resources.passes_over(self.engine, volume, self.owner)
        if is_spared and not self.worktree and self.owner.memos.has(volume.removal):
            self.owner.memos.add_lasting(f"volumes/{volume.name}", self._removal_of(volume))
        return is_spared

    def _removal_of(self, volume: Resource) -> str:
        return f"{self.folder} has removed the one of {volume.created}"

    def volumes_on_engine(self) -> dict[str, str]:
        """Return the names of the project's volumes by their keys, for a command that has no compose file."""
        found = resources.labelled(self.engine, "volume", f"{COMPOSE_PROJECT}={self.given}")
        return {key: f"{self.given}_{key}" for volume in found if (key := volume.labels.get(_VOLUME))}

    def _names_of(self, key: str) -> Iterator[tuple[str, Resource | None]]:
        """Yield the names that this job may use for a volume, best first, each with the volume if that exists."""
        of_folder = [] if self.worktree else [f"-{text.checksum(f'{os.getuid()} {self.folder}')}"]
        names = [f"{self.given}{end}_{key}" for end in ("", *of_folder, f"-{self.marks[labels.SCOPE]}")]
        existing = {volume.name: volume for volume in resources.find(self.engine, "volume", names)}
        for name in sorted(names, key=lambda name: not self.owner.memos.has(resources.use_of(name))):
            if name not in existing or name == names[-1] or self._may_use(existing[name]):
                yield name, existing.get(name)

    def _may_use(self, volume: Resource) -> bool:
        owner, maker = self.owner, volume.labels
        if self.worktree or labels.EXEC in maker:  # A worktree's volume goes with its run, and serves no other.
            return labels.EXEC in maker and owner.is_own(maker)
        if owner.memos.has(volume.removal) or maker.get(labels.UID, str(os.getuid())) != str(os.getuid()):
            return False
        if owner.memos.has_lasting(f"volumes/{volume.name}", self._removal_of(volume)):
            return False
        if owner.is_foreign(maker) and not labels.has_ended(maker, owner.context.settings):
            return False
        if owner.memos.has(resources.use_of(volume.name)):
            return True
        others = [c for c in resources.attached_to(self.engine, volume) if not owner.is_own(c.labels)]
        return all(map(self._is_leftover, others)) and not owner.memos.other_author(resources.use_of(volume.name))

    def _is_leftover(self, container: Container) -> bool:
        """Return whether it is a stopped container that compose has made in this folder without aicrun."""
        is_from_here = os.path.realpath(container.labels.get(_FOLDER, "/")) == self.folder
        return is_from_here and container.state != "running" and labels.SCOPE not in container.labels
