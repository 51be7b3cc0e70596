"""Rows that begin alike are computed once, with the result of computing each alone."""

import numpy as np
import pytest
import torch

from common.data.batches import Batch
from common.data.rows import Row
from common.flags import Flags
from fast_lm.model.build import empty_model
from fast_lm.model.load import load_weights
from fast_lm.model.packed_lm import PackedLM
from fast_lm.model.precision import set_precision
from fast_lm.ops.prefixes import find_shared_prefixes
from tests.reference import mean_loss, stock_model
from tests.tiny import FAMILIES

CPU = torch.device("cpu")
# Two branches, a repeated row, a row that begins another, the same tokens after another start, and a loner.
ROWS = [[5, 6, 7, 8, 9], [9, 6, 7, 8], [5, 6, 20, 8, 9, 10], [5, 6, 7], [5, 6, 7, 8, 9], [9, 6, 11], [12, 13]]


def batch_of(rows):
    return Batch([Row.of(np.array(row), np.array(row), "test") for row in rows], 1.0, CPU)


def packed(folder, dtype=torch.float32):
    flags = Flags(model=str(folder), dtype="fp32" if dtype == torch.float32 else "bf16")
    lm = empty_model(flags)
    set_precision(lm, dtype)
    load_weights(lm, flags)
    return PackedLM(lm, dtype)


@pytest.mark.parametrize("seed", range(5))
def test_tokens_share_a_state_exactly_when_all_before_them_is_equal(seed):
    random = np.random.default_rng(seed)
    rows = [random.choice([1, 256, 257], random.integers(1, 7)).astype(np.int32) for _ in range(30)]
    histories = [tuple(row[: end + 1]) for row in rows for end in range(len(row))]
    shared = find_shared_prefixes(rows, CPU)
    assert len(shared.distinct) == len(set(histories))
    assert [histories[place] for place in shared.distinct[shared.sources]] == histories


def test_a_shared_first_token_is_not_worth_it():
    assert find_shared_prefixes([np.r_[1, 2:40], np.r_[1, 3:40]], CPU) is None


@pytest.mark.parametrize("family", FAMILIES)
def test_losses_and_gradients_equal_the_stock_models(family, model_of):
    model, stock, seen = packed(model_of(family)), stock_model(model_of(family)), []
    model.check()
    model.lm.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].numel()))
    ours, theirs = model(batch_of(ROWS)).mean(), mean_loss(stock, [(row, row) for row in ROWS])
    assert seen == [16]  # of 28
    torch.testing.assert_close(ours, theirs)
    ours.backward(), theirs.backward()
    expected = dict(stock.named_parameters())
    for name, weight in model.lm.named_parameters():
        if weight.requires_grad:
            torch.testing.assert_close(weight.grad, expected[name].grad, rtol=1e-3, atol=1e-5, msg=name)


def test_with_sharing_off_a_hook_sees_whole_rows(model_of):
    model, seen = packed(model_of()), []
    shared = model(batch_of(ROWS))
    model.shares_prefixes = False
    model.lm.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].tolist()))
    torch.testing.assert_close(model(batch_of(ROWS)), shared)
    assert seen == [[sum(ROWS, [])]]


def test_the_tokens_that_round_up_a_half_precision_shape_stay_out(model_of):
    model = packed(model_of(), torch.bfloat16)
    alone = torch.cat([model(batch_of([row])) for row in ROWS])
    torch.testing.assert_close(model(batch_of(ROWS)), alone, rtol=0, atol=0.02)
