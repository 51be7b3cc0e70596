"""The training state of a DeepSpeed engine, at any ZeRO stage, and partitioning a model as it loads."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import nn

from common import ranks
from common.checkpoint.resume import Checkpoint, State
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
    return ZeroState(model, engine) if engine.zero_optimization() else TorchState(model, engine.optimizer)


class ZeroState:
    """Saves and restores ZeRO's partitioned masters and Adam moments as whole tensors."""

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

    def _steps_taken(self) -> int:
        return max((int(state.get("step", 0)) for state in self.inner.state.values()), default=0)

    def own_tensors(self) -> Iterator[tuple[str, int, torch.Tensor]]:
        from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

        if steps := self._steps_taken():
            self._link_moments()
        for index, (name, weight) in enumerate(self.parameters.items()):
            fields = {"weight": safe_get_full_fp32_param(weight)}
            if steps:
                fields |= {moment: safe_get_full_optimizer_state(weight, moment) for moment in MOMENTS}
                fields["step"] = torch.tensor(float(steps))
            if index % ranks.world_size() == ranks.rank():
                yield from ((f"{name}/{field}", 0, value) for field, value in fields.items())

    def scalars(self) -> dict[str, Any]:
        scaler = vars(self.zero.loss_scaler)
        return {"zero_scaler": {field: scaler[field] for field in SCALER_FIELDS if field in scaler}}

    @torch.no_grad()
    def restore(self, checkpoint: Checkpoint) -> None:
        from deepspeed import utils

        scaler = checkpoint.manifest["scalars"].get("zero_scaler", {})
        if scaler.keys() == self.scalars()["zero_scaler"].keys():  # else the run has changed to or from fp16
            vars(self.zero.loss_scaler).update(scaler)
        first = next(iter(self.parameters))
        has_moments = MOMENTS[0] in checkpoint.fields[first]
        if has_moments:
            numbers = checkpoint.manifest["scalars"].get("optimizer", {}).get(first, {})
            self._allocate_moments(int(numbers.get("step") or checkpoint.read(first, "step")))
        for name, weight in self.parameters.items():
            master = self._own_part(weight, checkpoint.read(name))
            (weight.ds_tensor if self.stage == 3 else weight).copy_(master)
            (utils.safe_set_local_fp32_param if self.stage == 3 else utils.safe_set_full_fp32_param)(weight, master)
            set_moment = (
                utils.safe_set_local_optimizer_state if self.stage == 3 else utils.safe_set_full_optimizer_state
            )
            for moment in MOMENTS if has_moments else ():
                set_moment(weight, self._own_part(weight, checkpoint.read(name, moment)), moment)

    def _own_part(self, weight: Any, whole: torch.Tensor) -> torch.Tensor:
        if self.stage < 3:
            return whole
        size = weight.ds_tensor.ds_numel
        return F.pad(whole.flatten(), (0, size * ranks.world_size() - whole.numel())).split(size)[ranks.rank()]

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
