"""Micro-batches under a token budget."""

import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from common.data import batches
from common.data.batches import BatchSampler, Limits
from common.data.rows import Row
from common.errors import UserError


def rows_of(lengths):
    return [Row.of(np.ones(length), np.ones(length), str(index)) for index, length in enumerate(lengths)]


@pytest.mark.parametrize("padded", [False, True])
def test_a_split_keeps_both_limits_and_every_row(padded):
    generator = random.Random(0)
    for _ in range(300):
        rows = rows_of(generator.choices([2, 3, 9, 20, 70], k=generator.randint(1, 30)))
        most_rows, tokens, world_size = (generator.randint(1, most) for most in (9, 120, 4))
        by_rank = Limits(most_rows, tokens, padded).split(rows, world_size, at_least := generator.randint(1, 5))
        assert len(by_rank) == world_size and len(set(map(len, by_rank))) == 1 and len(by_rank[0]) >= at_least
        all_batches = [members for own in by_rank for members in own]
        assert sorted(int(row.origin) for members in all_batches for row in members) == list(range(len(rows)))
        for lengths in (list(map(len, members)) for members in all_batches if len(members) > 1):
            assert len(lengths) <= most_rows and (len(lengths) * max(lengths) if padded else sum(lengths)) <= tokens


def test_a_split_takes_no_more_passes_than_it_needs():
    assert len(Limits(99, 100).split(rows_of([50, 30, 20, 40, 10, 50]), 1)[0]) == 2


@pytest.mark.parametrize("scanned", [0, 1000])
def test_a_fixed_count_holds_the_budget_in_every_step(scanned, monkeypatch):
    monkeypatch.setattr(batches, "MAX_SCANNED_ROWS", scanned)
    rows = rows_of([5] * 8 + [40] * 8 + [5, 40])

    class Data(SimpleNamespace):
        def __len__(self):
            return len(rows)

    sampler = BatchSampler(Data(shuffled=lambda seed, epoch, start, stop: rows[start:stop]), 0, 8, 8, 1, None, 90)
    sampler.fix_count(Counter(map(len, rows)), 1)
    for step in (1, 2, 3):
        assert len(sampler.batches(step)) == sampler.micro_batches == 4
        assert max(len(batch.input_ids) for batch in sampler.batches(step)) <= 90


def test_rows_made_in_a_step_carry_their_numbers_and_need_an_engine_that_does_not_count():
    sampler = BatchSampler(rows_of([5] * 4), 0, 4, 2, 1, None)
    made = sampler.batches_of([Row.answered([7, 8], [9] * count, weight=count) for count in (1, 2, 3)])
    assert [batch.loss_weight for batch in made] == [1 / 6] * 2
    for batch in made:
        assert batch.row_sums(batch.targets == 9).tolist() == batch.columns["weight"].tolist()
    (dummy,) = sampler.batches_of([])
    assert dummy.loss_weight == dummy.columns["weight"] == 0
    sampler.fix_count(Counter(), 1)
    with pytest.raises(UserError, match="counts micro-batches"):
        sampler.batches_of([])
