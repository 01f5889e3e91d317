"""The shape of the source. Which package may import which is import-linter's to check."""

import graphlib
import re

import grimp

from tests.rig.cluster import ROOT

SOURCES = sorted((ROOT / "aicrun").rglob("*.py"))


def test_no_files_import_in_a_circle():
    graph = grimp.build_graph("aicrun", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(SOURCES)


def test_only_the_judge_makes_or_changes_a_verdicts_code():
    deciders = [
        path.name for path in SOURCES if re.search(r"\bVerdict\((?!NamedTuple)|_replace\(code=", path.read_text())
    ]
    assert deciders == ["verdict.py", "judge.py"]
