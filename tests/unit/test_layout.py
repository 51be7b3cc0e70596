"""The shape of the code: its layers, what a recipe imports, and the docs' links."""

import ast
import re

import pytest

from tests.harness import ROOT
from tests.resumable import RECIPES

LAYERS = "ops masking weights data model inference checkpoint export run engines tools".split()


def imports_of(path):
    """The modules that each import statement names."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, path
            yield [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            yield [alias.name for alias in node.names]


def layer_of(module):
    package = [*module.split("."), ""][1]
    return LAYERS.index(package) if package in LAYERS else -1  # the process itself is below all


def test_imports_point_only_downward():
    assert sorted(path.parent.name for path in ROOT.glob("common/*/__init__.py")) == sorted(LAYERS)
    for path in ROOT.glob("common/**/*.py"):
        own = layer_of(".".join(path.relative_to(ROOT).with_suffix("").parts))
        for name in (name for names in imports_of(path) for name in names if name.startswith("common.")):
            assert layer_of(name) <= own, f"{path} imports {name}"
            assert "compat" not in name.split(".") or path == ROOT / "common" / "__init__.py", path


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_has_at_most_ten_imports_from_common(recipe):
    statements = [names for names in imports_of(ROOT / "recipes" / f"{recipe}.py") if names[0].startswith("common")]
    assert 0 < len(statements) <= 10


def test_common_never_imports_a_recipe_and_recipes_never_each_other():
    assert sorted(path.stem for path in (ROOT / "recipes").glob("*.py")) == sorted(RECIPES)
    for path in [*ROOT.glob("common/**/*.py"), *ROOT.glob("recipes/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or alias.name for alias in node.names]
                assert not {name.split(".")[0] for name in names} & {"recipes", "trl", "litgpt", "speculators"}, path


def test_links_in_the_docs_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)(?:#([^)]+))?\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], (
                page,
                target,
                anchor,
            )
