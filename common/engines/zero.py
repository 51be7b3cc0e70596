"""The training state of a DeepSpeed engine, at any ZeRO stage, and partitioning a model as it loads."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from common import ranks
from common.checkpoint.resume import Checkpoint, State
from common.checkpoint.sharded import own_part, put, unsharded
from common.checkpoint.state import TorchState, trained_parameters
from common.errors import UserError

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

MOMENTS = ("exp_avg", "exp_avg_sq")
SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def partitioner(ds_config: dict[str, Any] | None, dtype: torch.dtype) -> Callable[[nn.Parameter], None] | None:
    """Returns a function that splits a parameter over the ranks as it loads, or None below ZeRO-3."""
    if not ds_config or ds_config["zero_optimization"]["stage"] < 3:
        return None
    import deepspeed

    deepspeed.init_distributed()
    offload = {key: value for key, value in ds_config["zero_optimization"].items() if key == "offload_param"}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3, **offload}}

    partitioned: list[Any] = []  # the first parameter, through which DeepSpeed converts the rest

    def partition(weight: nn.Parameter) -> None:
        if weight.is_floating_point():
            weight.data = weight.data.to(dtype)
        if partitioned:
            partitioned[0].convert_to_zero_parameters([weight])
        else:
            deepspeed.zero.Init(module=nn.ParameterList([weight]), config_dict_or_path=config, dtype=dtype)
            partitioned.append(weight)

    return partition


def engine_state(model: nn.Module, engine: "DeepSpeedEngine") -> State:
    """Returns what a checkpoint saves of a DeepSpeed engine."""
    if engine.zero_optimization():
        return ZeroState(model, engine)
    state = TorchState(model, engine.optimizer)
    state.is_wrapped = True
    return state


def _steps_of(checkpoint: Checkpoint, name: str) -> int:
    """Returns the updates that Adam has made to a weight."""
    if MOMENTS[0] not in checkpoint.fields[name]:
        return 0
    numbers = checkpoint.manifest["scalars"].get("optimizer", {}).get(name, {})
    return int(numbers["step"] if "step" in numbers else checkpoint.read(name, "step"))


def _fields_after(steps: int) -> tuple[str, ...]:
    """Returns what a parameter has to save after this many updates."""
    return ("weight", *MOMENTS) if steps else ("weight",)


class ZeroState:
    """Saves and restores ZeRO's partitioned masters and Adam moments as unsharded tensors."""

    is_wrapped = True
    is_updated = False  # whether this step's update has begun

    def __init__(self, model: nn.Module, engine: "DeepSpeedEngine") -> None:
        self.parameters, self.zero, self.stage = (
            trained_parameters(model),
            engine.optimizer,
            engine.zero_optimization_stage(),
        )
        self.inner = self.zero.optimizer
        kind = type(self.inner).__name__
        if kind not in ("Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam"):
            raise UserError(
                f"Under ZeRO only Adam's state can be saved for any number of ranks, not {kind}'s. Use AdamW."
            )
        self.counts_in_tensors = kind in ("Adam", "AdamW")
        self.model = model
        self.held: set[str] = set()  # the weights that an update leaves out
        self.missed: Counter[str] = Counter()  # the updates that have left each out
        self._versions = {name: weight._version for name, weight in self.parameters.items()}
        self._zero_step, self.zero.step = self.zero.step, self._step

    def weight(self, name: str) -> torch.Tensor:
        """Returns the fp32 master; or the model's own copy, if the recipe has changed that."""
        master, live = self._read(name, "weight"), unsharded(self.parameters[name])
        return master if torch.equal(master.to(live), live) else live.float()

    def set_weight(self, name: str, value: torch.Tensor) -> None:
        self._write(name, "weight", value)

    def reset_optimizer(self, name: str) -> None:
        """Clears a weight's moments. It then counts as left out of every update so far."""
        if steps := self._steps_taken():
            self._link_moments()
            for field in MOMENTS:
                self._write(name, field, torch.zeros_like(self._read(name, field)))
            self.missed[name] = steps

    def _read(self, name: str, field: str) -> torch.Tensor:
        from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

        weight = self.parameters[name]
        return safe_get_full_fp32_param(weight) if field == "weight" else safe_get_full_optimizer_state(weight, field)

    def _write(self, name: str, field: str, value: torch.Tensor) -> None:
        from deepspeed import utils

        weight, is_split = self.parameters[name], self.stage == 3
        if field == "weight":
            put(weight, value)
            self._versions[name] = weight._version
            setter = utils.safe_set_local_fp32_param if is_split else utils.safe_set_full_fp32_param
            setter(weight, own_part(weight, value))
        else:
            setter = utils.safe_set_local_optimizer_state if is_split else utils.safe_set_full_optimizer_state
            setter(weight, own_part(weight, value), field)

    def require_unchanged(self) -> None:
        """Stops if the recipe has written into a weight, which the next update would overwrite from its master."""
        for name, weight in self.parameters.items():
            if weight._version != self._versions[name]:
                raise UserError(f"The recipe has changed {name}, which ZeRO would undo. Use run.set_weights for that.")

    def _step(self, *args: Any, **kwargs: Any) -> Any:
        """Runs ZeRO's update, and then makes each weight what torch's own Adam would have made it.

        ZeRO keeps all weights in one flat tensor with one step count. So it also moves the frozen ones, which are put
        back here. And it counts steps for a weight that the weight has missed, which `_correct_bias` makes up for."""
        self.is_updated = True
        steps_before = self._steps_taken()
        frozen_values = self._copy_frozen(with_moments=steps_before > 0)
        result = self._zero_step(*args, **kwargs)
        self._versions = {name: weight._version for name, weight in self.parameters.items()}
        was_applied = self._steps_taken() > steps_before  # fp16 may have skipped it
        if was_applied and (self.held or self.missed):
            self._link_moments()
            for (name, field), value in frozen_values.items():
                self._write(name, field, value)
            for name in sorted(self.missed.keys() - self.held):
                self._correct_bias(name, steps_before + 1)
            self.missed.update(self.held)
        return result

    def _copy_frozen(self, with_moments: bool) -> dict[tuple[str, str], torch.Tensor]:
        if with_moments and self.held:
            self._link_moments()
        fields = ("weight", *MOMENTS) if with_moments else ("weight",)
        return {(name, field): self._read(name, field).clone() for name in sorted(self.held) for field in fields}

    def _group_of(self, name: str) -> dict[str, Any]:
        """Returns the optimiser's parameter group that holds a weight."""
        groups = [x["params"] for x in self.zero.trainable_param_groups] if self.stage == 3 else self.zero.bit16_groups
        index = next(i for i, weights in enumerate(groups) if any(x is self.parameters[name] for x in weights))
        return self.inner.param_groups[index]

    def _correct_bias(self, name: str, steps: int) -> None:
        """Replaces the update that Adam has made as its step number `steps` with that of the weight's own count."""
        weight, mean, square = (self._read(name, field) for field in ("weight", *MOMENTS))
        group = self._group_of(name)

        def update_at(step: int) -> torch.Tensor:
            mean_correction, square_correction = (1 - beta**step for beta in group["betas"])
            return group["lr"] * mean / mean_correction / ((square / square_correction).sqrt() + group["eps"])

        self._write(name, "weight", weight + update_at(steps) - update_at(steps - self.missed[name]))

    def _steps_taken(self) -> int:
        return max((int(state.get("step", 0)) for state in self.inner.state.values()), default=0)

    def own_tensors(self) -> Iterator[tuple[str, int, torch.Tensor]]:
        if steps := self._steps_taken():
            self._link_moments()
        for index, name in enumerate(self.parameters):
            is_mine = index % ranks.world_size() == ranks.rank()
            for field in _fields_after(steps):
                value = self._read(name, field)
                if is_mine:
                    yield f"{name}/{field}", 0, value.cpu()
                del value  # so the device holds one unsharded tensor at a time
            if steps and is_mine:
                yield f"{name}/step", 0, torch.tensor(float(steps - self.missed[name]))

    def scalars(self) -> dict[str, Any]:
        scaler = vars(self.zero.loss_scaler)
        return {"zero_scaler": {field: scaler[field] for field in SCALER_FIELDS if field in scaler}}

    @torch.no_grad()
    def restore(self, checkpoint: Checkpoint) -> None:
        checkpoint.require(self.parameters)
        scaler = checkpoint.manifest["scalars"].get("zero_scaler", {})
        if scaler.keys() == self.scalars()["zero_scaler"].keys():  # else the run has changed to or from fp16
            vars(self.zero.loss_scaler).update(scaler)
        steps = {name: _steps_of(checkpoint, name) for name in self.parameters}
        most = max(steps.values())
        if most:
            self._allocate_moments(most)
        self.missed = Counter({name: most - own for name, own in steps.items() if own < most})
        for name in self.parameters:
            for field in _fields_after(steps[name]):
                self._write(name, field, checkpoint.read(name, field))

    def _allocate_moments(self, steps: int) -> None:
        """Makes Adam's state before its first step, since DeepSpeed's setters need it to exist."""
        masters = (
            self.zero.fp32_partitioned_groups_flat if self.stage == 3 else self.zero.single_partition_of_fp32_groups
        )
        for master in masters:
            device = master.device if self.inner.defaults.get("fused") else "cpu"
            count = torch.tensor(float(steps), device=device) if self.counts_in_tensors else steps
            self.inner.state[master] = {"step": count, **{moment: torch.zeros_like(master) for moment in MOMENTS}}
        self._link_moments()

    def _link_moments(self) -> None:
        """Links parameters to their moments again: stages 1 and 2 do so once, perhaps before every group has any."""
        if self.stage < 3:
            self.zero._hp_optimizer_states_linked = False
            self.zero._lazy_init_hp_params_optimizer_state()
