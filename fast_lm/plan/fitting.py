"""Makes a run fit: chooses its micro-batches, and the cheapest flags that save memory and keep the result."""

import contextlib
import copy
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from common import ranks, released
from common.console import quiet, say
from common.data.batches import BatchSampler
from common.data.prepare import Data
from common.errors import UserError
from common.files import read_json
from common.flags import Flags
from common.run.folder import RunFolder
from fast_lm.plan.cards import SIZE_FLAGS
from fast_lm.plan.memory import Plan, free_device_bytes

Changes = dict[str, Any]  # of flags
FULL_TOKENS = 4096  # in a micro-batch that keeps a GPU busy
NEVER_COST_MEMORY = {"gradient_checkpointing", "offload_activations", "offload_weights", "mlp_tiles"}  # on the device
SAME_WEIGHTS = NEVER_COST_MEMORY | {"sp_size", "max_length"}


class Fitter:
    """Plans a run under other flags. `build` returns a config's empty model and its engine. Every rank makes the same
    calls, and gets the same answers."""

    def __init__(self, folder: RunFolder, data: Data, build: Callable[[Any], tuple[Any, Any]]) -> None:
        self.folder = folder
        self.config = folder.config
        self.data = data
        self.build = build
        self.shortage = folder.shortage
        self.config.found.device_bytes = min(ranks.all_gather(free_device_bytes(self.config)))
        self._built: dict[str, tuple[Any, Any]] = {}

    @property
    def fills(self) -> bool:
        """Whether a micro-batch holds as many tokens as fit."""
        config = self.config
        has_no_default = not (config.micro_batch_size or config.micro_batch_tokens or config.found.layer_rules == 1)
        return has_no_default or (config.plans_for_gpu and not config.given & SIZE_FLAGS)

    def _with(self, changes: Changes) -> Flags:
        other = copy.copy(self.config)
        vars(other).update(changes)
        return other

    def plan(self, changes: Changes, tokens: int = 1) -> Plan | None:
        """Returns the plan under these flags, or None if the run refuses them. If the run chooses its micro-batches,
        they hold up to `tokens`, or one row."""
        other = self._with(changes)
        reshaping = sorted(changes.keys() - SAME_WEIGHTS)
        key = repr([(name, changes[name]) for name in reshaping if changes[name] != getattr(self.config, name, None)])
        with quiet(), contextlib.suppress(UserError):
            if key not in self._built:
                self._built[key] = self.build(other)
            model, engine = self._built[key]
            rows = other.micro_batch_size or 1
            if self.fills or self.shortage:
                rows = 1 if tokens == 1 else sys.maxsize
            sampler = self.folder.batch_sampler(self.data, rows, model.family, config=other)
            if rows == sys.maxsize:
                sampler.micro_batch_tokens = tokens
            elif rows == 1:
                sampler.micro_batch_size = 1
            return model.plan(other, self.data, sampler, engine.sharding)
        return None

    def _fits(self, changes: Changes, tokens: int = 1) -> bool:
        plan = self.plan(changes, tokens)
        return bool(plan and plan.fits and (tokens == 1 or plan.tokens_that_fit >= plan.tokens))

    def _candidates(self, changes: Changes) -> Iterator[Changes]:
        """Yields each combination of the options that are still open, cheapest first."""
        config = self._with(changes)
        options = {}
        for name, costs in config.memory_options().items():
            now = getattr(config, name)
            if name not in config.given | changes.keys():
                options[name] = {value: cost for value, cost in costs.items() if cost >= costs.get(now, 0)}
        combinations = [dict(zip(options, values, strict=True)) for values in itertools.product(*options.values())]
        yield from sorted(combinations, key=lambda own: sum(options[name][value] for name, value in own.items()))

    def cheapest(self, changes: Changes) -> Changes | None:
        """Returns the further flags with which a run under these `changes` fits, if any do."""
        candidates = list(self._candidates(changes))
        utmost = {name: max(own[name] for own in candidates) for name in NEVER_COST_MEMORY & candidates[0].keys()}
        plans: dict[str, Plan | None] = {}

        def plan_of(own: Changes) -> Plan | None:
            if repr(own) not in plans:
                plans[repr(own)] = self.plan(changes | own)
            return plans[repr(own)]

        def is_too_large(own: Changes, names: set[str]) -> bool:
            """Whether it would be so even with these options at their utmost, which spares planning all between."""
            plan = plan_of(own | {name: utmost[name] for name in names & utmost.keys()})
            return plan is not None and plan.peak_bytes > plan.device_bytes

        for own in candidates:
            if is_too_large(own, NEVER_COST_MEMORY) or is_too_large(own, {"mlp_tiles"}):
                continue
            plan = plan_of(own)
            if plan and plan.fits:
                return own
        return None

    def _choose(self) -> Changes:
        """Splits the experts over the fewest ranks that leave room for a full micro-batch. Else one row is enough."""
        if "ep_size" in self.config.memory_options() and "ep_size" not in self.config.given:
            sizes = list(self.config.memory_options()["ep_size"])
            if self._stored_plan() and (stored := (self.folder.record or {})["settings"].get("ep_size")) in sizes:
                sizes = [stored]
            if found := next((size for size in sizes if self._fits({"ep_size": size}, FULL_TOKENS)), None):
                return {"ep_size": found}
        return {} if self._fits({}) else self.cheapest({}) or {}

    def _stored_plan(self) -> dict[str, Any] | None:
        """Returns the plan.json of a run that goes on with as many ranks as it had."""
        path = self.folder.path / "plan.json"
        stored = read_json(path) if self.config.found.is_resumed and path.exists() else {}
        return stored if stored.get("ranks") == self.config.planned_ranks else None

    def settle(self, model: Any, engine: Any) -> tuple[Any, BatchSampler, Plan]:
        """Sets the chosen flags in the config. Returns the run's model, which they may have changed, with its steps and
        its plan."""
        config = self.config
        self._built["[]"] = model, engine
        if self.shortage and self.shortage["was_one_row"]:
            config.found.device_bytes = min(config.found.device_bytes or 0, self.shortage["planned_bytes"] - 1)

        choice = self._choose()
        options = config.memory_options()
        chosen = {name: x for name, x in choice.items() if x != getattr(config, name) and options[name][x]}
        if chosen:
            say(f"To fit in memory, this run takes {as_flags(chosen)}.")
            vars(config).update(chosen)
            with quiet():
                model, _ = self.build(config)

        sampler = self._sampler(model, engine)
        self.folder.settle_micro_batches(sampler, self.data, engine)
        plan = model.plan(config, self.data, sampler, engine.sharding)
        plan.chosen = chosen
        if not plan.fits:
            plan.advice = self.advice()
        return model, sampler, plan

    def _sampler(self, model: Any, engine: Any) -> BatchSampler:
        config = self.config
        rows = sys.maxsize if self.fills else config.micro_batch_size or sys.maxsize
        if config.found.layer_rules == 1 and not config.micro_batch_size:
            rows = released.load("runs").micro_batch_size(config)
        stored = self._stored_plan() if self.fills else None
        sampler = self.folder.batch_sampler(self.data, stored["micro_batch_size"] if stored else rows, model.family)
        if stored:
            sampler.micro_batch_tokens = stored.get("micro_batch_tokens")
        plan = model.plan(config, self.data, sampler, engine.sharding) if self.fills else None
        if plan and plan.tokens_that_fit < plan.tokens and not (stored and plan.fits):
            sampler.micro_batch_tokens = plan.tokens_that_fit
            say(f"A micro-batch holds at most {plan.tokens_that_fit:,} tokens, or one row, to fit.")
        return sampler

    def advice(self) -> str:
        """Names flags under which the run has been planned and fits, without any that it does not need. Else it gives
        the longest row that would fit."""
        config = self.config
        savers = [] if self.fills else [{"micro_batch_size": 1}]
        for name, costs in config.memory_options().items():
            savers += [{name: list(costs)[-1]}] * (name in config.given)
        savers += [{"ep_size": 1}] * ("ep_size" in config.given) + config.memory_savers
        savers = [own for own in savers if any(getattr(config, name, None) != value for name, value in own.items())]

        def merged(chosen: list[Changes]) -> Changes:
            return {name: value for own in chosen for name, value in own.items()}

        def fits(chosen: list[Changes]) -> bool:
            return self.cheapest(merged(chosen)) is not None

        for chosen in [*([own] for own in savers), *(savers[:count] for count in range(2, len(savers) + 1))]:
            if fits(chosen):
                for own in reversed(chosen[:-1]):
                    without = [other for other in chosen if other is not own]
                    chosen = without if fits(without) else chosen
                return f"It fits with: {as_flags(merged(chosen))}"

        fitting, too_long = 0, self.data.max_tokens(1, config.max_length)
        while too_long - fitting > max(64, fitting // 32):
            length = (fitting + too_long) // 2 if fitting else max(2, too_long // 4)
            fitting, too_long = (length, too_long) if fits([{"max_length": length}]) else (fitting, length)
        if fitting:
            return f"The longest row that fits has about {fitting:,} tokens. It fits with: --max_length {fitting}"
        return "No flag of this recipe mends that, nor do shorter rows. Take a smaller model, or other hardware."


def as_flags(changes: Changes) -> str:
    return " ".join(f"--{name} {str(value).lower()}" for name, value in changes.items())
