"""Holds the source to the rules in docs/architecture.md."""

import ast
import graphlib
import re
from collections import Counter

from tests.support.ranks import ROOT

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / "dpgrad").rglob("*.py"))
}
TREES = {name: ast.parse(path.read_text(encoding="utf-8")) for name, path in FILES.items()}


def imports_of(module):
    """Wherever they stand: also inside functions, and for type checking."""
    found = set()
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            named = (f"{node.module}.{alias.name}" for alias in node.names)
            found.update(name if name in FILES else node.module for name in named)
    return found & FILES.keys()


def part_of(module):
    return (*module.split("."), "__init__")[1]


def levels():
    """Each part's row in the manual's table."""
    table = (
        (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8").split("## Parts")[1].split("\n## ")[0]
    )
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    return {name: row for row, cell in enumerate(cells) for name in re.findall(r"`(\w+)(?:/|\.py)`", cell)}


def test_imports_point_down_the_manuals_table():
    level = levels()
    assert level.keys() == {part_of(module) for module in FILES}
    upward = [
        (module, other)
        for module in FILES
        for other in imports_of(module)
        if part_of(other) != part_of(module) and level[part_of(other)] <= level[part_of(module)]
    ]
    assert not upward


def test_there_is_no_cycle():
    assert len(list(graphlib.TopologicalSorter({m: imports_of(m) for m in FILES}).static_order())) == len(
        FILES
    )


# Documented despite the underscore, by dpgrad, Python or Accelerate.
PUBLIC = {"_module", "_replace", "_getframe", "_exit", "_is_accelerate_prepared"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in PUBLIC


def is_own(value):
    return ast.unparse(value) in ("self", "cls", "super()")


def test_no_module_uses_anothers_private_names():
    found = []
    for module, tree in TREES.items():
        nodes = list(ast.walk(tree))
        attributes = [node for node in nodes if isinstance(node, ast.Attribute) and is_private(node.attr)]
        own = {node.attr for node in attributes if is_own(node.value) and isinstance(node.ctx, ast.Store)}
        own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        if module != "dpgrad.torch_private":
            found += [(module, a.attr) for a in attributes if not is_own(a.value) and a.attr not in own]
            imported = (
                alias.name for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names
            )
            found += [(module, name) for name in imported if is_private(name)]
    assert not found


def test_no_two_classes_share_a_name():
    classes = (node for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in Counter(node.name for node in classes).items() if count > 1] == []


def test_only_release_makes_a_gradient():
    makers = {
        module
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign) and ast.unparse(node.value) != "None"
        if any(
            isinstance(part, ast.Attribute) and part.attr == "grad"
            for t in node.targets
            for part in ast.walk(t)
        )
    }
    # The probe puts back the gradients that it had set aside.
    assert makers == {"dpgrad.mechanism.release", "dpgrad.checks.probe.trials"}
    assert [module for module in FILES if "total.results()" in FILES[module].read_text(encoding="utf-8")] == [
        "dpgrad.mechanism.release"
    ]


def test_every_cache_is_bounded():
    unbounded = re.compile(r"functools\.cache\b|lru_cache\((maxsize=)?None")
    assert not [name for name, path in FILES.items() if unbounded.search(path.read_text(encoding="utf-8"))]


def test_a_warning_filter_is_only_set_for_a_while():
    def filters(tree):
        calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
        return {call for call in calls if ast.unparse(call.func).endswith(("filterwarnings", "simplefilter"))}

    for module, tree in TREES.items():
        blocks = (node for node in ast.walk(tree) if isinstance(node, ast.With))
        restored = [filters(block) for block in blocks if "catch_warnings" in ast.unparse(block.items)]
        assert filters(tree) == set().union(*restored), module
