"""Makes a run fit: chooses its micro-batches, and the cheapest flags that save memory and keep the result."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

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
from fast_lm.plan.memory import Plan, free_device_bytes

Changes = dict[str, Any]  # of flags
FULL_TOKENS = 4096  # in a micro-batch that keeps a GPU busy
NEVER_COST_MEMORY = {"gradient_checkpointing", "offload_activations", "offload_weights", "mlp_tiles"}  # on the device
SAME_WEIGHTS = NEVER_COST_MEMORY | {"sp_size", "max_length"}


def _as_key(changes: Changes) -> tuple[tuple[str, Any], ...]:
    return tuple(sorted(changes.items()))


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
        costs = config.memory_options()
        chosen = {name: x for name, x in self._choose().items() if x != getattr(config, name) and costs[name][x]}
        if chosen:
            say(f"To fit in memory, this run takes {as_flags(chosen)}.")
            vars(config).update(chosen)
            with quiet():
                model, _ = self.build(config)

        sampler = self._sampler(model, engine)
        self.folder.limit_micro_batches(sampler, self.data, engine)
        plan = model.plan(config, self.data, sampler, engine.sharding, self.device_bytes)
        plan.chosen = chosen
        if not plan.fits:
            plan.advice = self._advice()
            if has_long_rows:
                plan.fits_with_shorter_rows = self._cheapest({"max_length": config.window_length}) is not None
        return model, sampler, plan

    # ---- plans under other flags

    def _with(self, changes: Changes) -> RecipeFlags:
        other = copy.copy(self.config)
        vars(other).update(changes)
        return other

    def _plan(self, changes: Changes, tokens: int | None = None) -> Plan | None:
        """Returns the plan under these flags, or None if the run refuses them. Where the run chooses its micro-batches,
        they hold up to `tokens`, or else one row."""
        key = _as_key(changes), tokens
        if key not in self._plans:
            self._plans[key] = None
            with quiet(), contextlib.suppress(UserError):
                self._plans[key] = self._make_plan(changes, tokens)
        return self._plans[key]

    def _make_plan(self, changes: Changes, tokens: int | None) -> Plan:
        other = self._with(changes)
        differing = {name: x for name, x in changes.items() if x != getattr(self.config, name, None)}
        key = _as_key({name: x for name, x in differing.items() if name not in SAME_WEIGHTS})
        if key not in self._built:
            self._built[key] = self.build(other)
        model, engine = self._built[key]

        chooses_size = self.fills or self.folder.memory_limit
        sampler = self.folder.batch_sampler(
            self.data, None if chooses_size else other.micro_batch_size, model.family, other
        )
        if chooses_size and tokens:
            sampler.micro_batch_tokens = tokens
        elif chooses_size:
            sampler.micro_batch_size = 1
        return model.plan(other, self.data, sampler, engine.sharding, self.device_bytes)

    def _fits(self, changes: Changes, tokens: int | None = None) -> bool:
        plan = self._plan(changes, tokens)
        return bool(plan and plan.fits and (tokens is None or plan.tokens_that_fit >= plan.tokens))

    def _candidates(self, changes: Changes) -> Iterator[Changes]:
        """Yields each combination of the options that are still open, cheapest first."""
        config = self._with(changes)
        options = {}
        for name, costs in config.memory_options().items():
            if name in config.found.left_open and name not in changes:
                least = costs.get(getattr(config, name), 0)
                options[name] = {value: cost for value, cost in costs.items() if cost >= least}
        combinations = [dict(zip(options, values, strict=True)) for values in itertools.product(*options.values())]
        yield from sorted(combinations, key=lambda flags: sum(options[name][value] for name, value in flags.items()))

    def _cheapest(self, changes: Changes) -> Changes | None:
        """Returns the further flags with which a run under these `changes` fits, if any do."""
        candidates = list(self._candidates(changes))
        utmost = {name: max(flags[name] for flags in candidates) for name in NEVER_COST_MEMORY & candidates[0].keys()}

        def is_too_large(flags: Changes, names: set[str]) -> bool:
            """Whether it would be so even with these options at their utmost, which spares planning all between."""
            plan = self._plan(changes | flags | {name: utmost[name] for name in names & utmost.keys()})
            return plan is not None and plan.peak_bytes > plan.device_bytes

        for flags in candidates:
            if is_too_large(flags, NEVER_COST_MEMORY) or is_too_large(flags, {"mlp_tiles"}):
                continue
            if self._fits(changes | flags):
                return flags
        return None

    # ---- the choice

    def _choose(self) -> Changes:
        """Splits the experts over the fewest ranks that leave room for a full micro-batch. Else one row is enough."""
        config = self.config
        if "ep_size" in config.memory_options() and "ep_size" in config.found.left_open:
            sizes = list(config.memory_options()["ep_size"])
            if self._stored_plan() and config.found.record["settings"].get("ep_size") in sizes:
                sizes = [config.found.record["settings"]["ep_size"]]
            for size in sizes:
                if self._fits({"ep_size": size}, FULL_TOKENS):
                    return {"ep_size": size}
        return {} if self._fits({}) else self._cheapest({}) or {}

    def _stored_plan(self) -> dict[str, Any] | None:
        """Returns the plan.json of a run that resumes with as many ranks as it had."""
        path = self.folder.path / "plan.json"
        stored = read_json(path) if self.config.found.is_resumed and path.exists() else {}
        return stored if stored.get("ranks") == self.config.planned_ranks else None

    def _sampler(self, model: Any, engine: Engine) -> BatchSampler:
        config = self.config
        if not self.fills:
            return self.folder.batch_sampler(self.data, config.micro_batch_size, model.family)
        stored = self._stored_plan() or {}  # dropout's draws follow the micro-batches
        sampler = self.folder.batch_sampler(self.data, stored.get("micro_batch_size"), model.family)
        sampler.micro_batch_tokens = stored.get("micro_batch_tokens")
        plan = model.plan(config, self.data, sampler, engine.sharding, self.device_bytes)
        if plan.tokens_that_fit < plan.tokens and not (stored and plan.fits):
            sampler.micro_batch_tokens = plan.tokens_that_fit
            say(f"A micro-batch holds at most {plan.tokens_that_fit:,} tokens, or one row, to fit.")
        return sampler

    # ---- advice, for a run that does not fit

    def _savers(self) -> list[Changes]:
        """Returns what the user could change to save memory, the mildest first."""
        config = self.config
        savers: list[Changes] = [] if self.fills else [{"micro_batch_size": 1}]
        fixed = {name: costs for name, costs in config.memory_options().items() if name not in config.found.left_open}
        savers += [{name: list(costs)[-1]} for name, costs in fixed.items()]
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
            return self._cheapest(merged(several)) is not None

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
