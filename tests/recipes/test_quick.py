"""One run of each recipe, as part of `make test`."""

import pytest

from tests.harness import run
from tests.resumable import RECIPES


@pytest.mark.quick
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_learns_from_its_sample_without_a_warning(recipe, model_of, tmp_path):
    flags = {"max_steps": 6, "learning_rate": 3e-3, "dtype": "fp32"}
    result = run(recipe, model=model_of(num_hidden_layers=8), output_dir=tmp_path, **flags)
    before, *_, after = result.series("eval/loss")
    assert after < 0.97 * before and list(result.final.glob("*.safetensors"))
    assert "warning" not in result.output.lower()
