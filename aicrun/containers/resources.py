"""Networks and volumes: whose they are, which of them a job may remove, and how its prunes are limited."""

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, cast

from aicrun.containers import labels, neighbours
from aicrun.containers.engine import Container, Engine
from aicrun.containers.owner import Owner
from aicrun.containers.request import BUILT_IN_NETWORKS, Volume
from aicrun.errors import Refusal

Kind = Literal["network", "volume"]


class Resource(NamedTuple):
    kind: Kind
    name: str
    id: str  # of a network
    labels: dict[str, str]
    created: str = ""  # of a volume

    @staticmethod
    def inspected(kind: Kind, said: Mapping[str, Any]) -> "Resource":
        """Podman spells a network's keys in lower case."""
        fields = {key.lower(): value for key, value in said.items()}
        return Resource(
            kind, fields["name"], fields.get("id", ""), fields.get("labels") or {}, fields.get("createdat", "")
        )

    @property
    def removal(self) -> str:
        """The memo that the job has asked to remove this one, and not a later one of its name."""
        return f"removed {self.kind} {self.name} {self.id} {self.labels.get(labels.SCOPE)}"

    def is_meant_by(self, word: str) -> bool:
        return word == self.name or self.id.startswith(word)


def find(engine: Engine, kind: Kind, words: Sequence[str]) -> list[Resource]:
    """Return those of these networks or volumes that exist."""
    return [Resource.inspected(kind, said) for said in engine.describe(kind, words)]


def labelled(engine: Engine, kind: Kind, label: str) -> list[Resource]:
    return find(engine, kind, engine.ids(label, kind=kind))


def attached_to(engine: Engine, resource: Resource) -> list[Container]:
    """Return the containers that keep it from being removed."""
    which = ["--all"] if resource.kind == "volume" else []
    return engine.inspect(engine.answer("ps", *which, "--quiet", f"--filter={resource.kind}={resource.name}").split())


def use_of(volume: str) -> str:
    """Return the memo that a job uses this volume."""
    return f"uses volume {volume}"


def passes_over(engine: Engine, resource: Resource, owner: Owner) -> bool:
    """Return whether the job's request to remove it must be left undone, and if so, say it once."""
    if resource.kind == "network" and resource.name in BUILT_IN_NETWORKS:
        return False
    maker = resource.labels
    if resource.kind == "volume" and labels.SCOPE not in maker:
        maker = owner.memos.maker_of_volume(resource.name)
    attached = attached_to(engine, resource)
    users = [c.labels for c in attached if neighbours.is_spared(engine, c, "rm", owner)]
    if resource.kind == "volume" and (user := owner.memos.other_author(use_of(resource.name))):
        users.append(user)
    if not _may_remove(engine, maker, owner):
        why = f"it belongs to {labels.owner(maker)}"
    elif users:
        why = f"{labels.owner(users[0])} uses it"
    else:
        return False
    neighbours.tell_of_sparing(f"{resource.kind} {resource.name}", why, owner)
    if all(neighbours.is_hidden(container, owner) for container in attached):  # Else the engine would have refused.
        owner.memos.add(resource.removal)
    return True


def _may_remove(engine: Engine, maker: Mapping[str, str], owner: Owner) -> bool:
    if labels.SCOPE not in maker:
        return not owner.spares_unlabelled(engine)
    is_users = maker.get(labels.UID) == str(os.getuid())
    return owner.is_own(maker) or (is_users and labels.has_ended(maker, owner.context.settings))


def use_volumes(engine: Engine, volumes: Iterable[Volume], marks: Mapping[str, str], owner: Owner) -> None:
    """Create the missing ones with these labels, before the engine makes them with none, and remember their use."""
    wanted = {volume.name: volume for volume in volumes}
    existing = {found.name: found for found in find(engine, "volume", list(wanted))}
    for name, volume in wanted.items():
        if name not in existing:
            options = [f"--driver={volume.driver}"] if volume.driver else []
            options += [f"--opt={key}={value}" for key, value in volume.options.items()]
            engine.answer("volume", "create", *options, *labels.as_options({**volume.labels, **marks}), name)
        elif owner.memos.has(existing[name].removal):
            raise Refusal(
                f"will not use volume {name}: this job has asked to remove it, but it was spared with its data.",
                f"Put the job's id in the name. If it is yours, remove it outside aicrun: docker volume rm {name}",
            )
        owner.memos.add(use_of(name), marks)


def anonymous_volumes(container: Container) -> list[str]:
    """Return the names of the volumes that the engine has made for this container alone."""
    if container.host_config.get("VolumesFrom"):
        return []
    # Compose hands a container's anonymous volumes on to its successor by name.
    asked = "" if labels.STACK in container.labels else json.dumps(container.host_config)
    names = (mount.get("Name") or "" for mount in (container.inspection or {}).get("Mounts") or ())
    return [name for name in names if re.fullmatch("[0-9a-f]{64}", name) and name not in asked]


def remember_anonymous(containers: Iterable[Container], owner: Owner) -> None:
    """Call this before containers are removed, since only they prove whose their anonymous volumes are."""
    for container in containers:
        for name in anonymous_volumes(container) if owner.is_own(container.labels) else ():
            owner.memos.add_volume(name)


def prune_filters(engine: Engine, kind: str, given: Collection[str], owner: Owner) -> list[tuple[str, str]]:
    """Return a filter for each pass of a prune of containers, networks or volumes. The last is for the job's own.

    `given` has the keys of the user's filters.
    """
    scopes, unlabelled = list(reversed(owner.context.scopes)), []
    if owner.spares_unlabelled(engine):
        owner.note_once("spared", "prune takes only what this job has made, and passes over the rest.")
    else:
        if kind != "container":
            makers = (found.labels for found in labelled(engine, cast(Kind, kind), labels.SCOPE))
            scopes[:0] = {m[labels.SCOPE] for m in makers if owner.is_foreign(m) and _may_remove(engine, m, owner)}
        # Docker spares only what matches every `label!` filter, so ours and the user's would cancel each other.
        if "label!" not in given and (engine.kind, kind) != ("podman", "volume"):
            unlabelled = [("label!", labels.SCOPE)]
    return [*unlabelled, *(("label", f"{labels.SCOPE}={scope}") for scope in scopes)]


def prune_unlabelled_volumes(engine: Engine, given: Collection[str], owner: Owner) -> list[str]:
    """Remove those of the job's volumes that no filter can select, and return their names."""
    if "label" in given:
        return []
    remembered = owner.memos.keep_volumes(engine.ids(kind="volume"))
    names = {name for name in remembered if owner.is_own(owner.memos.maker_of_volume(name))}
    if engine.kind == "podman" and not (given or owner.spares_unlabelled(engine)):  # It has no `label!` for volumes.
        names |= set(engine.ids(kind="volume")) - set(engine.ids(labels.SCOPE, kind="volume"))
    unused = names.intersection(engine.answer("volume", "ls", "--quiet", "--filter=dangling=true").split())
    return engine.call("volume", "rm", *unused).out.split() if unused else []
