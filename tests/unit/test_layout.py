"""The shape of the source. Which package may import which is import-linter's to check."""

import ast
import collections
import graphlib
import re

import grimp

from tests.rig.cluster import ROOT

SOURCES = sorted((ROOT / "aicrun").rglob("*.py"))


def test_no_files_import_in_a_circle():
    graph = grimp.build_graph("aicrun", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(SOURCES)


def test_no_folder_is_a_crowd():
    sizes = collections.Counter(path.parent for path in SOURCES)
    assert [folder.name for folder, size in sizes.items() if size > 20] == []


def test_a_public_class_name_means_one_thing():
    classes = [node for path in SOURCES for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef)]
    names = collections.Counter(node.name for node in classes if not node.name.startswith("_"))
    assert [name for name, count in names.items() if count > 1] == []


def test_only_the_judge_makes_or_changes_a_verdicts_code():
    deciders = [
        path.name for path in SOURCES if re.search(r"\bVerdict\((?!NamedTuple)|_replace\(code=", path.read_text())
    ]
    assert deciders == ["verdict.py", "judge.py"]
