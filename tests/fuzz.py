"""`make fuzz`: the parsers that aicrun has of its own, under atheris.

    python -m tests.fuzz TARGET [libFuzzer's options]

A target may refuse its input with an AicrunError. Any other exception is a finding, and so is a slow input.
`test_parsers.py` runs the same targets on seeded input, and on all that the fuzzer has found.
"""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    import atheris

    instrumented = atheris.instrument_imports(include=["aicrun"])
else:
    instrumented = contextlib.nullcontext()

with instrumented:
    from aicrun import options, text
    from aicrun.containers.cli import docker, parsing
    from aicrun.containers.context import Context
    from aicrun.containers.request import Request
    from aicrun.errors import AicrunError
    from aicrun.head.outcomes import Dependency
    from aicrun.node.scancel import SCANCEL
    from aicrun.probe import Probe
    from aicrun.records import files
    from aicrun.records.identity import Process
    from aicrun.records.record import Header, Submission, upgraded
    from aicrun.records.verdict import Verdict
    from aicrun.remote.protocol import Decoder
    from aicrun.runs import judge
    from aicrun.schedulers import batch, clients, hostlist
    from aicrun.schedulers.base import FINAL
    from aicrun.schedulers.slurm import gres, scheduler, site


def fuzz_options(source):
    words = source.split("\0")
    unhelped = options.Grammar("sbatch", valued="", flags="", getopt=True, read_help=lambda program: source)
    unhelped.spellings = batch.SBATCH.spellings
    for grammar in (unhelped, SCANCEL, parsing.RUN, parsing.COMPOSE_UP):
        with contextlib.suppress(AicrunError):
            given, rest = grammar.scan(words)
            assert words[len(words) - len(rest) :] == rest, "what follows the options must be left as it is"
            batch.array_size(given)
            grammar.scan_mixed(words)
    for read in (Request().gpus, Request().cgroup_rule, Request().device, docker.mount_of, Dependency.parse):
        with contextlib.suppress(AicrunError):
            read(words[0])
    text.assignments(source)
    batch.header(words[0])


def fuzz_gres(source):
    class OneFile(Probe):
        def read(self, path):
            return source

        def names(self, folder):
            return ["a.conf"]

    for read in (gres.held, gres.configured, gres.is_shared):
        with contextlib.suppress(AicrunError):
            read(source)
    gres.node_config(site.lines(OneFile(), "/gres.conf", "rig"), "node1")


def fuzz_scontrol(source):
    scheduler.parse_sacct(source, FINAL)
    for status in clients.parse_jobs(source, FINAL):
        verdict = judge.of_job(status, None)
        assert 0 < verdict.code < 256, "without the command's word nothing passes, and an exit code is one byte"
        assert 0 <= judge.of_allocation(status).code < 256


def fuzz_hostlist(source):
    with contextlib.suppress(AicrunError):
        assert all(number >= 0 for number in hostlist.indices(source))
    assert len(hostlist.expand(source)) <= hostlist.MAX_ITEMS


def fuzz_records(source):
    with contextlib.suppress(AicrunError):
        list(Decoder().feed(os.fsencode(source)))
    if process := Process.parse(source):
        process.alive()
    with tempfile.NamedTemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as file:
        file.write(os.fsencode(source))
        file.flush()
        for shape in (Verdict, Submission, Header, Context, Process):
            with contextlib.suppress(AicrunError):
                value = files.read(Path(file.name), shape)
                json.dumps(files.encode(value))
                if shape is Verdict:
                    value.explain()
                elif shape is Header:
                    upgraded(value, value.token)


_PROCESS = '{"host": "h", "boot": "b", "namespace": "1", "pid": 5, "started": 7}'
# Coverage does not see into a regular expression, so the fuzzer is given what those look for.
WORDS = [
    *("999", "99999999999", "-1", "[0-9999]", "²", "\n   ", "\n\nJobId=8 JobName=", "COMPLETED", "ExitCode=", "(IDX:"),
    *("null", "1e999", "NaN", "[[[[", '"\\ud800"', '"\\u0000"', "#SBATCH ", "--array=", "Include ", "File="),
]
TARGETS = {
    "options": (
        fuzz_options,
        [
            "-N2\0--gpus-per-n\0a:1\0--array=0-9:2,15%4\0--\0job.sh",
            "#!/bin/sh\n#SBATCH -WN2 --comment 'a b'\n",
            '"device=0,1",capabilities=video',
            "-it\0--rm\0-e\0A=1\0image",
            "  -p, --partition=name   text\n\0--part",
        ],
    ),
    "gres": (
        fuzz_gres,
        [
            "gpu:a100:2(IDX:0,3),shard:1(0/8)",
            'NodeName=node[1-2] Name=gpu Type=a File="/dev/d[3,1]" # c\nAutoDetect=rsmi\nName=gpu \\\n MultipleFiles=/a,/b',
            "Include %c/*.conf",
        ],
    ),
    "scontrol": (
        fuzz_scontrol,
        [
            "JobId=7 ArrayJobId=7 ArrayTaskId=1 JobName=x\n   UserId=ci(5) GroupId=ci(5)\n   JobState=FAILED Reason=None Dependency=(null)\n"
            "   BatchFlag=1 ExitCode=3:0\n   NodeList=n[1-2]\n     Nodes=n1 CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:0)\n   WorkDir=/\n   Comment=a\n\n",
            "7|ci|CANCELLED by 0|node1|1700000000|0:15|name|comment|sbatch job.sh",
        ],
    ),
    "hostlist": (fuzz_hostlist, ["gpu[08-10,3],login r[1-2]n[1,5]", "0,2-3"]),
    "records": (
        fuzz_records,
        [
            '{"format": 1, "code": 3, "source": "command", "reason": "r", "job": "1", "gpus": ["/dev/a"], "findings": [{"cause": "c", "blame": "node", "summary": "s"}]}',
            f'{{"format": 1, "job": {{"scheduler": "slurm", "cluster": "", "id": "1", "user": "ci"}}, "via": "sbatch", "submitter": {_PROCESS}, "sent": 1.5}}',
            f'{{"format": 1, "kind": "exec", "token": "a-1-0.2", "command": ["true"], "uid": 1, "creator": {_PROCESS}, "role": null}}',
            "log 3\nabcend 0\n",
            "h/b/1/5/7",
        ],
    ),
}


def run(target, source):
    with contextlib.suppress(AicrunError):
        TARGETS[target][0](source)


def main(target, *flags):
    with tempfile.TemporaryDirectory() as corpus:
        for number, example in enumerate(TARGETS[target][1]):
            Path(corpus, str(number)).write_text(example)
        words = Path(corpus, ".words")
        words.write_text("".join('"' + "".join(f"\\x{byte:02x}" for byte in word.encode()) + '"\n' for word in WORDS))
        flags = (f"-dict={words}", *flags)
        atheris.Setup(
            [sys.argv[0], "-timeout=3", "-max_len=4096", *flags, corpus], lambda data: run(target, os.fsdecode(data))
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
