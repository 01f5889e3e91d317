"""The verbs that create and remove networks and volumes, and the prunes. A gate does most of this by itself."""

import csv
from collections.abc import Callable, Iterator

from aicrun import options
from aicrun.containers import labels, resources
from aicrun.containers.engine import Engine
from aicrun.containers.owner import Launch, Owner
from aicrun.containers.request import Volume
from aicrun.options import Grammar, Option

VERBS = (
    *(f"{kind} {verb}" for kind in ("network", "volume") for verb in ("create", "rm", "remove", "prune")),
    *("prune", "system prune"),
)
_REMOVE = Grammar("rm", valued="t|time", flags="a|all f|force h|help i|ignore")
_PRUNE = Grammar("prune", valued="filter", flags="a|all build dry-run external f|force h|help volumes")
Line = Callable[[list[str]], list[str]]  # from the verb's arguments to the whole command line


def prepare(engine: Engine, verb: str, arguments: list[str], owner: Owner, line: Line) -> Launch:
    if verb == "network create":
        return Launch(line([*labels.as_options(_labels_of_network(engine, owner)), *arguments]))
    if owner.gate:
        return Launch(line(arguments))
    if verb == "volume create":
        return Launch(line([*labels.as_options(labels.kept(owner.context.labels)), *arguments]))
    if verb.endswith("prune"):
        return Launch(line(_prune(engine, verb, arguments, owner)))
    return Launch(_remove(engine, "volume" if verb.startswith("volume") else "network", arguments, owner, line))


def _labels_of_network(engine: Engine, owner: Owner) -> dict[str, str]:
    """One that exec's own command creates is meant to stay."""
    if owner.direct:
        return labels.kept(owner.context.labels) | ({labels.FENCED: "yes"} if owner.gate else {})
    owner.before_create(engine, gpus=False, networks=True)
    return owner.labels_for(None, detaches=False)


def _remove(engine: Engine, kind: resources.Kind, arguments: list[str], owner: Owner, line: Line) -> list[str]:
    if owner.record is None:
        return line(arguments)
    given, names = _REMOVE.scan_mixed(arguments)
    if options.has(given, "all"):
        names = engine.ids(kind=kind)
    spared = [found for found in resources.find(engine, kind, names) if resources.passes_over(engine, found, owner)]
    if not spared:
        return line(arguments)
    kept = [word for word in names if not any(resource.is_meant_by(word) for resource in spared)]
    return line([*options.words(o for o in given if o.name != "all"), *kept]) if kept else ["true"]


def _prune(engine: Engine, verb: str, arguments: list[str], owner: Owner) -> list[str]:
    """Return the arguments for the pass that takes the job's own. If no question is asked, make the others here."""
    given, _ = _PRUNE.scan_mixed(arguments)
    filters = [option for option in given if option.name == "filter"]
    keys = {(option.value or "").partition("=")[0] for option in filters}
    kinds = {"prune": ["container"], "system prune": ["container", "network"]}.get(verb, verb.split()[:1])
    kinds += ["volume"] if options.has(given, "volumes") else []
    if owner.record and "container" in kinds:
        resources.remember_anonymous(engine.containers(f"{labels.SCOPE}={owner.context.scopes[0]}"), owner)
    for kind in kinds if owner.record and options.has(given, "force") else ():
        passes = resources.prune_filters(engine, kind, keys, owner)
        # `system prune` would free the anonymous volumes of its containers too late.
        for key, value in passes if verb == "system prune" else passes[:-1]:
            own = options.words(filters) if verb == "system prune" else arguments
            print(engine.answer(kind, "prune", "--force", f"--filter={key}={value}", *own), end="", flush=True)
        if kind == "volume":
            resources.prune_unlabelled_volumes(engine, keys, owner)
    return [f"--filter=label={labels.SCOPE}={owner.context.scopes[0]}", *arguments]


def use_volumes(engine: Engine, given: list[Option], owner: Owner) -> None:
    """Do for the volumes that the options of `run` name what the gate would do."""
    if owner.record and not owner.gate:
        resources.use_volumes(engine, _named_volumes(given), labels.kept(owner.context.labels), owner)


def _named_volumes(given: list[Option]) -> Iterator[Volume]:
    for option in given:
        if option.name == "volume":
            yield from Volume.in_bind(option.value or "", options.last(given, "volume-driver") or "")
        elif option.name == "mount":
            pairs = mount_fields(option.value or "")
            fields = dict(pairs)
            settings, marks = (
                dict(value.partition("=")[::2] for key, value in pairs if key == wanted)
                for wanted in ("volume-opt", "volume-label")
            )
            if fields.get("type", "volume") == "volume" and fields.get("source"):
                yield Volume(fields["source"], fields.get("volume-driver", ""), settings, marks)


def mount_fields(spec: str) -> list[tuple[str, str]]:
    """Return the keys and values of --mount, which is a line of CSV."""
    fields = (field.partition("=") for field in next(csv.reader([spec.replace("\n", " ").replace("\r", " ")]), []))
    return [("source" if key.lower() == "src" else key.lower(), value) for key, _, value in fields]
