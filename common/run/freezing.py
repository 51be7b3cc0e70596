"""Has `requires_grad_()` take effect in the middle of a run, alike under every engine and over a resume."""

import contextlib
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from common.errors import UserError


class Freezing:
    """DDP, FSDP and DeepSpeed expect a gradient for each weight that they were given. So during a step, a frozen one
    gets a gradient of zero, and the update leaves it out. `state` is a `TorchState` or a `ZeroState`."""

    def __init__(self, model: nn.Module, state: Any, notes: dict[str, Any]) -> None:
        """Call it before the checkpoint is restored, whose `notes` say what had been unfrozen."""
        self.model: Any = model
        self.state = state
        self.notes = notes
        self.is_due = False  # set at the start of a step
        self._undo = contextlib.ExitStack()
        for name, settings in notes.get("unfrozen", {}).items():
            if name not in state.parameters:
                self._unfreeze(name, settings)
        for name in notes.get("frozen", ()):
            if name in state.parameters:
                state.parameters[name].requires_grad_(False)
        model.register_forward_pre_hook(self._before_forward, prepend=True)

    def _unfreeze(self, name: str, settings: dict[str, Any] | None = None) -> dict[str, Any]:
        if self.state.is_wrapped or name not in dict(self.state.model.named_parameters()):
            raise UserError(
                f"The recipe unfreezes {name}, which this engine was not given. Have it train in build_model, and "
                "freeze it before the first step; then it can be unfrozen at any time."
            )
        settings = self.state.add(name, settings)
        getattr(self.model, "note_trained_weights", lambda: None)()
        return settings

    def _before_forward(self, *_: Any) -> None:
        if not (self.is_due and torch.is_grad_enabled()):
            return
        self.is_due = False
        state = self.state
        getattr(state, "require_unchanged", lambda: None)()
        for name, tensor in [*state.model.named_parameters(), *state.model.named_buffers()]:
            if tensor.requires_grad and name not in state.parameters:
                self.notes.setdefault("unfrozen", {})[name] = self._unfreeze(name)

        state.held = {name for name, weight in state.parameters.items() if not weight.requires_grad}
        for weight in map(state.parameters.get, state.held):
            self._undo.callback(weight.requires_grad_(True).requires_grad_, False)
            if isinstance(weight, DTensor):  # FSDP differentiates a copy, and then calls this kind of hook
                self._undo.enter_context(weight.register_post_accumulate_grad_hook(_clear_gradient))
            else:
                self._undo.enter_context(weight.register_hook(torch.zeros_like))

    def end_step(self) -> None:
        self._undo.close()

    def note(self) -> None:
        """Notes what is frozen now, for a checkpoint."""
        self.notes.pop("frozen", None)
        if frozen := [name for name, weight in self.state.parameters.items() if not weight.requires_grad]:
            self.notes["frozen"] = frozen


def _clear_gradient(weight: Any) -> None:
    weight.grad.zero_()
