"""The shape of the source. Which package may import which is import-linter's to check."""

import ast
import graphlib
import re

import grimp

from tests.rig.cluster import ROOT

SOURCES = sorted((ROOT / "aicrun").rglob("*.py"))


def test_no_files_import_in_a_circle():
    graph = grimp.build_graph("aicrun", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(SOURCES)


def nodes_of(path):
    return list(ast.walk(ast.parse(path.read_text())))


def decides(node):
    """Whether it is a call that makes a verdict, or changes a code."""
    if not isinstance(node, ast.Call):
        return False
    called = ast.unparse(node.func)
    changes_code = called.endswith("._replace") and "code" in [keyword.arg for keyword in node.keywords]
    return changes_code or bool(re.search(r"\bVerdict(\._make)?$", called))


def test_only_the_judge_makes_or_changes_a_verdicts_code():
    deciders = [str(path.relative_to(ROOT)) for path in SOURCES if any(map(decides, nodes_of(path)))]
    assert deciders == ["aicrun/records/verdict.py", "aicrun/runs/judge.py"]


def strings_in(nodes):
    """All but the docstrings."""
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return [n for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str) and n not in docstrings]


def test_words_that_must_not_be_printed_are_words_that_could_be():
    """Else a check for their absence goes on passing after the message is reworded."""
    said = "\n".join(string.value for path in SOURCES for string in strings_in(nodes_of(path)))
    stale = []
    for path in (ROOT / "tests").rglob("*.py"):
        nodes = nodes_of(path)
        checks = (node for node in nodes if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.NotIn))
        absent = {check.left for check in checks if re.search("stderr|stdout|output", ast.unparse(check))}
        strings = strings_in(nodes)
        known = "\n".join(["Traceback", said, *(string.value for string in strings if string not in absent)])
        phrases = (string for string in strings if string in absent and re.fullmatch("[A-Za-z ',-]+", string.value))
        stale += [f"{path.name}:{one.lineno}: {one.value}" for one in phrases if one.value not in known]
    assert stale == []
