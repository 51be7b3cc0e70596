"""Stochastic rounding, in floats and in the codes of each published format, and templates with a run's defaults."""

import json

import pytest
import torch

from common.masking.defaults import with_defaults, without_defaults
from common.rounding import generator_of, round_to, round_to_levels
from fast_lm.weights.quantized_formats import read_eight_bit, read_four_bit
from fast_lm.weights.requantize import add_to_codes
from tests import published
from tests.tiny import CHATML, make_tokenizer


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_a_float_goes_to_a_neighbour_and_its_mean_is_exact(dtype):
    grid = torch.arange(2**8 if dtype.itemsize == 1 else 2**16).to(torch.int8 if dtype.itemsize == 1 else torch.int16)
    grid = grid.view(dtype).float()
    grid = grid[grid.isfinite()].unique()
    assert torch.equal(round_to(grid, dtype, generator_of("a")).float(), grid)
    assert round_to(torch.tensor([-3e38, 3.4e38]), dtype, generator_of("a")).float().isfinite().all()
    for value in (1.003, -1.003, 0.999, 1e-4, -1e-4, 300.7):
        rounded = round_to(torch.full((200_000,), value), dtype, generator_of("a")).float()
        below, above = grid[grid <= value].max(), grid[grid >= value].min()
        assert set(rounded.unique().tolist()) == {below.item(), above.item()}
        assert rounded.double().mean().item() == pytest.approx(value, abs=(above - below).item() / 200)


def test_levels_in_any_order_and_beyond_their_ends():
    levels = torch.tensor([0.0, 2, 1, -0.0, -4])
    for value, mean in ((1.25, 1.25), (-1, -1), (0, 0), (9, 2), (-9, -4)):
        chosen = round_to_levels(torch.full((100_000,), float(value)), levels, generator_of("a"))
        assert levels[chosen].mean().item() == pytest.approx(mean, abs=0.02)


@pytest.mark.parametrize("write", published.FORMATS, ids=lambda write: write.__name__)
def test_an_update_far_below_the_grid_survives_in_each_format(write):
    torch.manual_seed(0)
    stored, before = write(torch.randn(512, 512))
    names = {"weight": "", "weight_packed": "", "scale": "_scale_inv"}
    parts = {names.get(name, name.removeprefix("weight")): part for name, part in stored.items()}

    def decoded(codes):
        matrix = read_four_bit(parts | {"": codes})
        return matrix.floats() if matrix else read_eight_bit(parts | {"": codes}, None)

    update = 0.004 * torch.randn(512, 512)
    codes, change = add_to_codes(parts, update, None, generator_of("a"))
    assert (codes.shape, codes.dtype) == (parts[""].shape, parts[""].dtype)
    torch.testing.assert_close(decoded(codes) - before, change, atol=1e-5, rtol=1e-4)
    assert 0.88 < (change * update).sum() / update.square().sum() < 1.06
    same, _ = add_to_codes(parts, torch.zeros(512, 512), None, generator_of("a"))
    assert torch.equal(same.view(torch.uint8), parts[""].view(torch.uint8))


@pytest.mark.parametrize(
    "prompt", ["Be brief.", 'Say "{{ x }}" %} \\n \\ \r\n\t ž 😀 #}', "{# Its template: #}{{ '' }}"]
)
def test_a_template_with_defaults_renders_as_the_run_did(prompt):
    source = "\n {{ mode }} {{ extra | tojson }}" + CHATML
    options = {"mode": False, "extra": {"a": [None, 1.5, "x"]}}
    plain, served = (
        make_tokenizer(source),
        make_tokenizer(with_defaults(source, prompt, json.loads(json.dumps(options)))),
    )
    asked, own = [{"role": "user", "content": "Hi"}], [{"role": "system", "content": "Mine"}]

    def text(tokenizer, messages, **options):
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)

    assert text(served, asked) == text(plain, [{"role": "system", "content": prompt}, *asked], **options)
    assert text(served, own + asked, mode=7) == text(plain, own + asked, **options | {"mode": 7})
    assert without_defaults(served.chat_template) == source
