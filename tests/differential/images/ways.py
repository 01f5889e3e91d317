"""Running a case by hand and under aicrun, and taking down what can be seen of it afterwards."""

import re
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

from tests.rig.cluster import TOOLS

HERE = Path(__file__).parent
ENGINES = ("docker", "podman", "apptainer")  # in the order in which aicrun prefers them
KEPT = "/home/ci/differential"  # what lasts as long as the cluster does
PREFIXES = {name: Path(f"{TOOLS}-{name}") for name in ("torch", "mpich", "openmpi")}
_SYSTEM = ("/usr", "/lib", "/lib64", "/run/rig/sysfs")  # the cluster's /sys has links into the last
_NOISE = r"(?m)^(srun: |hwloc/linux: |.* UCX +ERROR scandir).*\n"  # apptainer shows only a part of the cluster's /sys


class Outcome(NamedTuple):
    code: int
    output: str
    files: dict[str, str]  # each with its owner, mode and content
    said: str = ""  # by aicrun

    def __str__(self):
        files = "".join(f"{name}: {content}\n" for name, content in self.files.items())
        return f"exit {self.code}\n{self.output}{files}{self.said}"


def by_hand(cluster, case, engine):
    """Run the case under plain srun. With an engine, that runs the line which a careful user would write."""
    container = _container_line(cluster, case, engine) if engine else ""
    task = cluster.write("task", f'#!/bin/sh\nexec {container} "$@"')
    tasks = "--ntasks-per-node=1" if case.per_node else ""
    done = _run(cluster, case, f"srun --quiet {case.job} {tasks} {task} {case.longhand or case.command} 2>&1")
    return Outcome(done.returncode, re.sub(_NOISE, "", done.stdout), _files(cluster))


def under_aicrun(cluster, case, engine):
    """Run the case under `submit`, on nodes where aicrun chooses that engine."""
    flags = ["--timeout 2m", *(["--per-node"] if case.per_node else [])]
    if engine:
        flags += [f"--in-image {_image(cluster, case.image, engine)}", *(f"--mount {one}:ro" for one in _lent(case))]
    path = _path_without(cluster, ENGINES[: ENGINES.index(engine)]) if engine else "$PATH"
    done = _run(cluster, case, f"PATH={path} aicrun submit {case.job} {' '.join(flags)} {case.flags} -- {case.command}")
    return Outcome(done.returncode, re.sub(_NOISE, "", done.stdout), _files(cluster), done.stderr)


def _run(cluster, case, line):
    """Each way gets the same folders, made anew: `work` to run in, and `data` to mount."""
    for folder in ("work", "data"):
        shutil.rmtree(cluster.path(folder), ignore_errors=True)
    cluster.write("data/given", "given\n", 0o644)
    for file in (HERE / "work").glob("*.*"):
        cluster.write(f"work/{file.name}", file.read_text())
    prefixes = " ".join(f"{name.upper()}={prefix}" for name, prefix in PREFIXES.items())
    script = f"export {prefixes} DATA=$PWD/data; cd work\n{case.before}\n{line}"
    return cluster.run(script, errors="replace")


def _files(cluster):
    """Return what the case has left in its folders. Hidden ones hold what differs between two plain runs as well."""
    found = {}
    for path in sorted(path for folder in ("work", "data") for path in cluster.path(folder).rglob("*")):
        name, status = str(path.relative_to(cluster.path(""))), path.lstat()
        if "/." not in name and name != "data/given" and not (HERE / name).exists():
            content = path.read_text(errors="replace") if path.is_file() else ""
            found[name] = f"{status.st_uid} {status.st_mode:o} {content}".rstrip()
    return found


def _lent(case):
    return [*_SYSTEM, *(PREFIXES[name] for name in case.needs.split() if name in PREFIXES)] if case.needs else []


def _container_line(cluster, case, engine):
    image = _image(cluster, case.image, engine)
    devices = ["/dev/kfd", *(f"/dev/dri/{name}" for name in cluster.gpus(3, 2))]  # the job's on node1
    options = ["-v $PWD:$PWD", *(f"-v {folder}:{folder}:ro" for folder in _lent(case)), case.options]
    options += ["-e SLURM_NODEID=$SLURM_NODEID"] if case.per_node else []
    if engine == "apptainer":
        options += [f"-v {device}" for device in devices]
        words = re.sub(r"(?<!\S)-v ", "--bind ", re.sub(r"(?<!\S)-e ", "--env ", " ".join(options)))
        verb = "run" if case.through_entry_point else "exec"
        user = "--fakeroot --no-home --writable-tmpfs" if case.as_root else ""
        return f"apptainer --silent {verb} --contain --cleanenv --no-eval {user} --pwd $PWD {words} {image}"
    options += [f"--device {device}" for device in devices]
    options += [] if case.through_entry_point else ["--entrypoint="]
    options += ["--network=host"] if case.per_node else []
    options += ["--user 0:0"] if case.as_root else ["--user $(id -u):$(id -g) -e HOME=/tmp"]
    if engine == "podman":
        options += ["--group-add keep-groups", *([] if case.as_root else ["--userns=keep-id"])]
    else:
        options.append("--group-add $(stat -c %g /dev/kfd)")
    return f"{engine} --log-level=error run --rm -w $PWD {' '.join(options)} {image}"


def _image(cluster, stage, engine):
    """Return the name that a stage of the Dockerfile has for this engine. It is built once for each cluster."""
    name, archive = f"rig/like-{stage}", f"{KEPT}/{stage}.tar"
    if not cluster.path(archive).exists():
        dockerfile = cluster.write(f"{KEPT}/context/Dockerfile", (HERE / "Dockerfile").read_text())
        cluster.sh(f"docker build -q --network=none --target {stage} -t {name} $(dirname {dockerfile})")
        cluster.sh(f"docker save -o {archive} {name}")
    if engine == "podman":
        name = f"localhost/{name}"
        load = f"podman pull -q docker-archive:{archive}"
        cluster.sh(f"podman image exists {name} || podman tag $({load} | tail -1) {name}")
    if engine == "apptainer":
        name = f"{KEPT}/{stage}.sif"
        cluster.sh(f"[ -e {name} ] || apptainer --silent build {name} docker-archive:{archive}")
    return name


def _path_without(cluster, programs):
    """Return a PATH that has all of the node's programs but these."""
    if not programs:
        return "$PATH"
    folder = f"{KEPT}/without-{'-'.join(programs)}"
    if not cluster.path(folder).exists():
        link = f"ln -sf /usr/sbin/* .; ln -sf /usr/bin/* .; ln -sf /run/rig/bin/* .; rm {shlex.join(programs)}"
        cluster.sh(f"mkdir -p {folder}; cd {folder}; {link}")
    return folder
