"""Chooses the fastest plan that fits: a run's micro-batches, and the flags that save memory and keep the result."""

import bisect
import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from common import ranks
from common.console import quiet, say
from common.data.batches import BatchSampler
from common.data.prepare import Data
from common.errors import UserError
from common.files import read_json
from common.flags import RecipeFlags
from common.run.engine import Engine
from common.run.folder import RunFolder
from fast_lm.plan.gpus import SIZE_FLAGS
from fast_lm.plan.memory import USABLE_SHARE, Plan, free_device_bytes, fullest_micro_batch

Changes = dict[str, Any]  # of flags
QUICK_TO_VARY = {"gradient_checkpointing", "offload_activations", "offload_weights", "mlp_tiles", "sp_size"}
SAME_WEIGHTS = QUICK_TO_VARY | {"max_length"}  # these need no other model
WORTHWHILE = 0.99  # a further saver must bring the time below this share


class Choice(NamedTuple):
    """Flags under which a run fits, with micro-batches of `tokens`."""

    flags: Changes
    tokens: int
    seconds: float  # of a step


def _as_key(changes: Changes) -> tuple[tuple[str, Any], ...]:
    return tuple(sorted(changes.items()))


def _least(values: range, is_enough: Callable[[int], bool]) -> int:
    """Returns the first of the values that is enough. The last one is."""
    return values[bisect.bisect_left(values, True, hi=len(values) - 1, key=is_enough)]


class Fitter:
    """Plans a run under other flags. `build` returns a config's empty model and its engine, and `first` is what it has
    returned for the run's own config. Every rank makes the same calls, and gets the same answers."""

    def __init__(
        self, folder: RunFolder, data: Data, build: Callable[[Any], tuple[Any, Engine]], first: tuple[Any, Engine]
    ) -> None:
        self.folder = folder
        self.config = config = folder.config
        self.data = data
        self.build = build
        self._built = {_as_key({}): first}  # by the changes that give other weights
        self._plans: dict[Any, Plan | None] = {}
        self._shared_sizes: dict[Any, tuple[int, int]] = {}  # a micro-batch's rows and tokens, with --sp_size

        self.device_bytes = min(ranks.all_gather(free_device_bytes(config)))
        if folder.memory_limit and folder.memory_limit["was_one_row"]:  # so the last plan was too kind
            self.device_bytes = min(self.device_bytes, folder.memory_limit["planned_bytes"] - 1)
        # Whether a micro-batch holds as many tokens as fit. On a CPU, a recipe's usual size is as fast.
        has_size = config.micro_batch_size or config.micro_batch_tokens
        self.fills = SIZE_FLAGS <= config.found.left_open and (config.plans_for_gpu or not has_size)

    def fit(self) -> tuple[Any, BatchSampler, Plan]:
        """Sets the chosen flags in the config. Returns the run's model, which they may have changed, with its steps and
        its plan."""
        config = self.config
        model, engine = self._built[_as_key({})]
        has_long_rows = config.max_length is None and self.data.max_tokens(1, config) > config.window_length + 1
        self.fills |= has_long_rows and SIZE_FLAGS <= config.found.left_open
        choice = self._choose()
        chosen = {name: x for name, x in (choice.flags if choice else {}).items() if x != getattr(config, name)}
        vars(config).update(chosen)
        if chosen := {name: x for name, x in chosen.items() if name != "ep_size" or x > 1}:
            say(f"To fit in memory, this run takes {as_flags(chosen)}.")
            with quiet():
                model, _ = self.build(config)

        sampler = self._sampler(model, choice)
        self.folder.limit_micro_batches(sampler, self.data, engine)
        plan = model.plan(config, self.data, sampler, engine.sharding, self.device_bytes)
        plan.chosen = chosen
        if not plan.fits:
            plan.advice = self._advice()
            if has_long_rows:
                plan.fits_with_shorter_rows = self._fastest({"max_length": config.window_length}, 1) is not None
        return model, sampler, plan

    # ---- plans under other flags

    def _with(self, changes: Changes) -> RecipeFlags:
        other = copy.copy(self.config)
        vars(other).update(changes)
        return other

    def _plan(self, changes: Changes) -> Plan | None:
        """Returns the plan under these flags, or None if the run refuses them. Where the run chooses its micro-batches,
        a rank takes all its rows at once."""
        key = _as_key(changes)
        if key not in self._plans:
            self._plans[key] = None
            with quiet(), contextlib.suppress(UserError):
                self._plans[key] = self._make_plan(changes)
        return self._plans[key]

    def _make_plan(self, changes: Changes) -> Plan:
        other = self._with(changes)
        differing = {name: x for name, x in changes.items() if x != getattr(self.config, name, None)}
        if differing.get("ep_size") == 1 and not vars(self.config)["ep_size"]:
            del differing["ep_size"]
        key = _as_key({name: x for name, x in differing.items() if name not in SAME_WEIGHTS})
        if key not in self._built:
            self._built[key] = self.build(other)
        model, engine = self._built[key]
        return model.plan(
            other, self.data, self._whole_sampler(other, model.family), engine.sharding, self.device_bytes
        )

    def _whole_sampler(self, config: Any, family: Any) -> BatchSampler:
        return self.folder.batch_sampler(self.data, None if self.fills else config.micro_batch_size, family, config)

    def _candidates(self, changes: Changes) -> list[Changes]:
        """Returns each combination of the options that are still open, the mildest first."""
        config, options = self._with(changes), {}
        earlier = self._stored_plan(even_if_failed=True).get("chosen", {}) if self.folder.memory_limit else {}
        for name, listed in config.memory_options().items():
            if name in config.found.left_open and name not in changes:
                values, least = list(listed), earlier.get(name, getattr(config, name))
                options[name] = values[values.index(least) :] if least in values else values
        combinations = [dict(zip(options, values, strict=True)) for values in itertools.product(*options.values())]

        def is_allowed(flags: Changes) -> bool:
            values = vars(config) | flags
            return not values.get("offload_activations") or values["gradient_checkpointing"]

        return list(filter(is_allowed, combinations))

    def _varied(self, plan: Plan, flags: Changes) -> Plan:
        """Returns a plan under other flags. Ranks that share their micro-batches have more rows in them."""
        other = plan.varied(plan.tokens, **flags)
        config = other.work.flags
        if config.sp_size != plan.work.flags.sp_size:
            key = config.sp_size, config.max_length, config.micro_batch_size
            if key not in self._shared_sizes:
                with quiet():
                    sampler = self._whole_sampler(config, plan.family)
                self._shared_sizes[key] = sampler.micro_batch_size, fullest_micro_batch(config, self.data, sampler)
            rows, tokens = self._shared_sizes[key]
            other = other.varied(tokens)
            other.micro_batch_size = rows
        return other

    def _sizes(self, plan: Plan) -> list[int]:
        """Returns the tokens that a micro-batch may be given, the most first."""
        if self.folder.memory_limit:
            most = min(plan.tokens, max(plan.work.longest, self.folder.memory_limit["tokens"]))
        else:
            most = plan.tokens
        if not self.fills:
            return [most]
        least = min(most, self.data.max_tokens(1, plan.work.flags) if self.data.is_grouped else plan.work.longest)
        if stored := self._stored_plan():  # dropout's draws follow the micro-batches
            return sorted({min(most, max(stored.get("micro_batch_tokens") or most, least)), least}, reverse=True)
        rows = {math.ceil(plan.micro_batch_size / count) for count in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)}
        return sorted(
            {most, least, *(min(most, max(least, math.ceil(n * plan.rows.length))) for n in rows)}, reverse=True
        )

    def _spend_room(self, plan: Plan, share: float) -> Iterator[Changes]:
        """For a plan that fits with its savers on all blocks, yields the ways to spare some blocks, and still fit."""
        work, is_open = plan.work, self.config.found.left_open

        def fits(flags: Changes) -> bool:
            return plan.varied(plan.tokens, **flags).fits_into(share)

        def with_fewest(flags: Changes, name: str) -> Changes:
            count = _least(range(1, work.layers + 1), lambda count: fits(flags | {name: count}))
            return flags | {name: count} if count < work.layers else flags

        if self.folder.memory_limit:  # the estimate has been too kind
            yield {}
            return
        starts: list[Changes] = [{}]
        if work.recomputed and "keep_attention" in is_open and work.has_flash and fits({"keep_attention": True}):
            starts.append({"keep_attention": True})
        for flags in starts:
            if work.streamed_bytes and "offload_blocks" in is_open:  # for each byte, a copy costs more
                flags = with_fewest(flags, "offload_blocks")
            if (
                work.recomputed
                and {"recompute_blocks", "gradient_checkpointing"} <= is_open
                and work.recomputes_single_blocks
            ):
                flags = with_fewest(flags, "recompute_blocks")
            yield flags

    def _fastest(self, changes: Changes, share: float) -> Choice | None:
        """Returns the fastest further flags with which a run under these `changes` fits into a share of the memory."""
        candidates = self._candidates(changes)
        mildest = next(filter(None, (self._plan(changes | flags) for flags in candidates)), None)
        if mildest is None:
            return None

        def at_best(flags: Changes) -> float:
            """A step's time if memory were no limit."""
            spared = {"recompute_blocks": 1, "offload_blocks": 1} if not self.folder.memory_limit else {}
            spared = {name: x for name, x in spared.items() if name in self.config.found.left_open}
            return self._varied(mildest, flags | spared).time.seconds

        best = None
        for bound, _, flags in sorted((at_best(flags), order, flags) for order, flags in enumerate(candidates)):
            if best and bound > WORTHWHILE * best.seconds:
                break
            choice = self._tuned(changes, flags, share)
            is_better = choice and (best is None or choice.seconds < WORTHWHILE * best.seconds)
            if is_better and self._plan(changes | flags):  # else the run would refuse those flags
                best = choice
        return best

    def _tuned(self, changes: Changes, flags: Changes, share: float) -> Choice | None:
        """Returns the fastest micro-batch and use of spare memory under these flags, if they fit at all."""
        weights = self._plan({name: x for name, x in (changes | flags).items() if name not in QUICK_TO_VARY})
        if weights is None:
            return None
        whole, best = self._varied(weights, changes | flags), None
        for tokens in self._sizes(whole):
            plan = whole.varied(tokens)
            if not plan.fits_into(share):
                continue
            for more in self._spend_room(plan, share):
                seconds = plan.varied(tokens, **more).time.seconds
                if best is None or seconds < WORTHWHILE * best.seconds:
                    best = Choice(flags | more, tokens, seconds)
            if self._stored_plan():  # it keeps its micro-batches, if they fit
                return best
        if best is None:
            return None
        larger = range(self._sizes(whole)[0], best.tokens - 1, -1)  # real rows are not all of the mean length
        return best._replace(tokens=_least(larger, lambda count: whole.varied(count, **best.flags).fits_into(share)))

    # ---- the choice

    def _choose(self) -> Choice | None:
        """Leaves a margin, if any plan does. A run that resumes on the same ranks keeps its split of the experts."""
        config, usual = self.config, USABLE_SHARE["cuda" if self.config.plans_for_gpu else "cpu"]
        splits: list[Changes] = [{}]
        if self._stored_plan() and "ep_size" in config.found.left_open:
            splits.insert(0, {"ep_size": config.found.record["settings"].get("ep_size") or 1})
        for split, share in itertools.product(splits, (usual, (1 + usual) / 2, 1)):
            if choice := self._fastest(split, share):
                return choice._replace(flags=split | choice.flags)
        return None

    def _stored_plan(self, even_if_failed: bool = False) -> dict[str, Any]:
        """Returns the plan.json of a run that resumes with as many ranks as it had."""
        return self._earlier_plan if self.config.found.is_resumed or even_if_failed else {}

    @cached_property
    def _earlier_plan(self) -> dict[str, Any]:
        path = self.folder.path / "plan.json"
        stored = read_json(path) if path.exists() else {}
        return stored if stored.get("ranks") == self.config.planned_ranks else {}

    def _sampler(self, model: Any, choice: Choice | None) -> BatchSampler:
        config = self.config
        if not self.fills:
            return self.folder.batch_sampler(self.data, config.micro_batch_size, model.family)
        stored = self._stored_plan()
        sampler = self.folder.batch_sampler(self.data, stored.get("micro_batch_size"), model.family)
        sampler.micro_batch_tokens = stored.get("micro_batch_tokens")
        fullest = fullest_micro_batch(config, self.data, sampler)
        tokens = choice.tokens if choice else self.data.max_tokens(1, config)
        if tokens < fullest:
            sampler.micro_batch_tokens = tokens
            say(f"A micro-batch holds at most {tokens:,} tokens.")
        return sampler

    # ---- advice, for a run that does not fit

    def _savers(self) -> list[Changes]:
        """Returns what the user could change to save memory, the mildest first."""
        config = self.config
        savers: list[Changes] = [] if self.fills else [{"micro_batch_size": 1}]
        fixed = {name: values for name, values in config.memory_options().items() if name not in config.found.left_open}
        savers += [{name: list(values)[-1]} for name, values in fixed.items()]
        if "ep_size" in fixed:
            savers.append({"ep_size": 1})
        savers += config.memory_savers
        return [flags for flags in savers if any(getattr(config, name, None) != x for name, x in flags.items())]

    def _advice(self) -> str:
        """Names flags under which the run has been planned and fits, without any that it does not need. Else it gives
        the longest row that would fit."""
        savers = self._savers()

        def merged(several: list[Changes]) -> Changes:
            return {name: value for flags in several for name, value in flags.items()}

        def fits(several: list[Changes]) -> bool:
            return self._fastest(merged(several), 1) is not None

        each_alone = [[flags] for flags in savers]
        first_few = [savers[:count] for count in range(2, len(savers) + 1)]
        if needed := next(filter(fits, each_alone + first_few), None):
            for flags in reversed(needed[:-1]):
                without = [other for other in needed if other is not flags]
                if fits(without):
                    needed = without
            return f"It fits with: {as_flags(merged(needed))}"

        fitting, too_long = 0, self.data.max_tokens(1, self.config)
        while too_long - fitting > max(64, fitting // 32):  # a binary search
            length = (fitting + too_long) // 2 if fitting else max(2, too_long // 4)
            if fits([{"max_length": length}]):
                fitting = length
            else:
                too_long = length
        if fitting:
            return f"The longest row that fits has about {fitting:,} tokens. It fits with: --max_length {fitting}"
        return (
            "It would not fit with any flag of this recipe, nor with shorter rows. Use a smaller model, or more memory."
        )


def as_flags(changes: Changes) -> str:
    return " ".join(f"--{name} {str(value).lower()}" for name, value in changes.items())
