"""The scripts of the suite. Lines such as `# needs: hip` among a script's leading comments tell how to run it."""

import itertools
import re
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent


class Sample(NamedTuple):
    name: str
    text: str
    sites: str = "confined unconfined"  # those on which it works under plain sbatch
    ways: str = "submit run exec"
    needs: str = ""  # of hip, mpich, openmpi and compose
    before: str = ""  # a line for the shell that submits it
    arguments: str = ""
    ends: str = "COMPLETED 0"  # under plain sbatch: the state, and the code that a shell would report
    warns: str = ""  # a pattern for what aicrun may say

    @property
    def head(self):
        """The #! line and the comments that follow it."""
        return "".join(itertools.takewhile(lambda line: line[0] in "#\n", self.text.splitlines(keepends=True)))

    def observed(self, helpers):
        """The script, made to write down its environment first."""
        note = f"{helpers}/note-environment"
        if "python" in self.text.partition("\n")[0]:
            line = f'import os; os.spawnl(os.P_WAIT, "{note}", "{note}", "script")\n'
        else:
            line = f"{note} script\n"
        return self.head + line + self.text.removeprefix(self.head)


def load(path):
    sample = Sample(path.name, path.read_text())
    return sample._replace(**dict(re.findall(rf"(?m)^# ({'|'.join(Sample._fields[2:])}): (.*)", sample.head)))


SAMPLES = [load(path) for path in sorted((HERE / "scripts").iterdir())]
HELPERS = sorted(path for path in (HERE / "helpers").iterdir() if path.is_file())
