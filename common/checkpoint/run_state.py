"""All that a run saves: its engine's state, what else the recipe has changed in the model, and its own tensors."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from common import ranks
from common.checkpoint.resume import KEPT, Checkpoint
from common.checkpoint.sharded import put, unsharded
from common.checkpoint.state import place_of, split_ranges


class RunState:
    """A `State` around a `TorchState` or a `ZeroState`. `untrained` names the model's further tensors to save."""

    def __init__(
        self, engine: Any, kept: dict[str, dict[str, torch.Tensor]], untrained: Callable[[], list[str]]
    ) -> None:
        self.engine = engine
        self.kept = kept
        self.untrained = untrained
        self.split = split_ranges(engine.model)

    def _tensor(self, name: str) -> Any:
        path, _, leaf = name.rpartition(".")
        return getattr(self.engine.model.get_submodule(path), leaf)

    def weight(self, name: str) -> torch.Tensor:
        """Returns a tensor of the model as it stands, in fp32 if it trains."""
        return self.engine.weight(name) if name in self.engine.parameters else unsharded(self._tensor(name))

    def set_weight(self, name: str, value: torch.Tensor) -> None:
        if name in self.engine.parameters:
            self.engine.set_weight(name, value)
        else:
            put(self._tensor(name), value)

    def _written(self, key: str, name: str, index: int, value: torch.Tensor) -> Iterator[tuple[str, int, torch.Tensor]]:
        first, is_mine = place_of(self.split, name, index)
        if is_mine:
            yield key, first, value.to("cpu", copy=True)

    def _beside_the_engine(self) -> Iterator[tuple[str, int, torch.Tensor]]:
        for index, name in enumerate(name for name in self.untrained() if name not in self.engine.parameters):
            yield from self._written(f"{name}/weight", name, index, self.weight(name))
        for title, tensors in self.kept.items():
            for index, (name, value) in enumerate(tensors.items()):
                yield from self._written(f"{KEPT}{title}/{name}", name, index, value.detach())

    def own_tensors(self) -> Iterator[tuple[str, int, torch.Tensor]]:
        yield from self.engine.own_tensors()
        yield from self._beside_the_engine()

    def live_tensors(self) -> Iterator[tuple[str, int, torch.Tensor]]:
        """As `own_tensors`, without the optimiser, and with anything that was done to the weights since its step."""
        for index, name in enumerate(self.engine.parameters):
            yield from self._written(f"{name}/weight", name, index, self.weight(name))
        yield from self._beside_the_engine()

    def differs_from(self, checkpoint: Checkpoint) -> bool:
        differs = False
        for key, first, value in self.live_tensors():  # to the end, since the ranks gather together
            name, field = key.split("/")
            rows = range(first, first + len(value)) if {name, field} & self.split.keys() else None
            differs = differs or key not in checkpoint.manifest["tensors"]
            differs = differs or not torch.equal(value, checkpoint.read(name, field, rows).to(value.dtype))
        return any(ranks.all_gather(differs))

    def scalars(self) -> dict[str, Any]:
        return dict(self.engine.scalars())

    def _read(self, checkpoint: Checkpoint, name: str, field: str) -> torch.Tensor:
        owned, _ = self.split.get(name) or self.split.get(field) or (None, None)
        return checkpoint.read(name, field, owned)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.engine.restore(checkpoint)
        present = self.engine.model.state_dict().keys()
        for name in sorted(checkpoint.fields.keys() & present - self.engine.parameters.keys()):
            self.set_weight(name, self._read(checkpoint, name, "weight"))

    def restore_kept(self, checkpoint: Checkpoint, title: str) -> None:
        """Gives the kept dict of this title what the checkpoint holds of it."""
        tensors = self.kept[title]
        for name in checkpoint.kept.get(title, ()):
            value = self._read(checkpoint, f"{KEPT}{title}", name)
            if name in tensors:
                tensors[name].detach().copy_(value)
            else:
                tensors[name] = value.to(ranks.device())
