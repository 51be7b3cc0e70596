"""Sampling with a seed for each prompt."""

import torch

from fast_lm.inference.generate import generate
from fast_lm.inference.sampling import _rank_unfinished_last
from tests.decoders import adapted_model, make_decoder


def test_seeded_draws_have_the_models_distribution_and_ignore_the_rows_beside_them(tmp_path):
    model, count, temperature = adapted_model(make_decoder(tmp_path, "llama")), 4000, 0.25
    prompt = [7, 8, 9]
    with torch.no_grad(), model.stock() as lm:
        p = (lm(input_ids=torch.tensor([prompt])).logits[0, -1] / temperature).softmax(-1)
    drawn = generate(model, [prompt] * count, [1], 1, temperature, seeds=list(range(count)))
    shares = torch.tensor(drawn).flatten().bincount(minlength=len(p)) / count
    assert p.max() > 0.05
    assert ((shares - p).abs() <= 5 * (p / count).sqrt() + 1 / count).all()

    (alone,) = generate(model, [prompt], [1], 12, 1.0, seeds=[5])
    assert generate(model, [[3] * 9, prompt], [1], 12, 1.0, seeds=[6, 5])[1] == alone
    assert generate(model, [prompt], [1], 12, 1.0, seeds=[6]) != [alone]


def test_a_thought_that_never_ends_does_not_win_among_negative_rewards():
    group = [{"score": -1.0}, {"score": 0.0, "unfinished_thought": True}, {"score": -3.0}]
    _rank_unfinished_last(group)
    assert [sample["score"] for sample in group] == [-1, -3, -3]
