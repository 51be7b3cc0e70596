"""The shape of the code: its layers, what a recipe imports, and the docs' links."""

import ast
import graphlib
import importlib
import re

import pytest

from tests.harness import ROOT
from tests.resumable import RECIPES

# From the bottom up. The modules beside a package's folders are its process (common), or its face (fast_lm).
LAYERS = {
    "common": ["", "masking", "data", "checkpoint", "run", "engines"],
    "fast_lm": ["ops", "weights", "model", "inference", "plan", "export", "drafts", ""],
}
ALLOWED = {"common": {"common"}, "fast_lm": {"common", "fast_lm"}, "recipes": {"common", "fast_lm"}}
OURS = {"common", "fast_lm", "llm_recipes", "recipes", "benchmarks", "tests"}


def imports_of(path):
    """The full name of all that a file imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, path
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def layer_of(module):
    package, folder, *_ = [*module.split("."), ""]
    return LAYERS[package].index(folder if folder in LAYERS[package] else "")


@pytest.mark.parametrize("package", LAYERS)
def test_imports_point_only_downward(package):
    assert {path.parent.name for path in ROOT.glob(f"{package}/*/__init__.py")} == set(LAYERS[package]) - {""}
    for path in ROOT.glob(f"{package}/**/*.py"):
        own = layer_of(".".join(path.relative_to(ROOT).with_suffix("").parts))
        for name in (name for name in imports_of(path) if name.startswith(f"{package}.")):
            assert layer_of(name) <= own, f"{path} imports {name}"


def test_no_files_import_each_other_in_a_circle():
    paths = [path for package in LAYERS for path in ROOT.glob(f"{package}/**/[!_]*.py")]
    files = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in paths}
    graph = {}
    for module, path in files.items():
        names = set(imports_of(path))
        graph[module] = files.keys() & (names | {name.rpartition(".")[0] for name in names})
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(files)  # raises at a circle


@pytest.mark.parametrize("package", ALLOWED)
def test_common_needs_no_fast_lm_and_nothing_needs_a_recipe_or_a_peer(package):
    for path in ROOT.glob(f"{package}/**/*.py"):
        imported = {name.split(".")[0] for name in imports_of(path)}
        assert imported & {*OURS, "trl", "litgpt", "speculators"} <= ALLOWED[package], path
        if package == "common":
            assert not re.search(r"import_module\(f?.(fast_lm|llm_recipes)", path.read_text()), path


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_uses_only_our_public_names(recipe):
    assert sorted(path.stem for path in (ROOT / "recipes").glob("*.py")) == sorted(RECIPES)
    names = [name for name in imports_of(ROOT / "recipes" / f"{recipe}.py") if name.split(".")[0] in OURS]
    assert names
    for module, _, name in (name.rpartition(".") for name in names):
        assert name in importlib.import_module(module).__all__, (module, name)


def test_links_in_the_docs_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)(?:#([^)]+))?\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]  # as GitHub
            assert not anchor or anchor in anchors, (page, target, anchor)
