"""What a run has to know of the engine that trains it."""

from dataclasses import dataclass, field
from typing import Any

from common.run.optimizers import require_plain_adamw


@dataclass(frozen=True)
class Sharding:
    """What an engine splits over the ranks. ZeRO's stage 1 is the optimiser, 2 adds the gradients, 3 the weights."""

    stage: int = 0
    offload_optimizer: bool = False
    offload_weights: bool = False
    state_bytes: int = 8  # for each trained weight at stage 0, beside the weight and its gradient


@dataclass(frozen=True)
class Engine:
    """Describes an engine. The default is plain torch; `DeepSpeedSetup` derives these from its file."""

    sharding: Sharding = Sharding()
    counts_micro_batches: bool = False  # then every step has equally many
    resume_identity: dict[str, Any] = field(default_factory=dict)  # its settings that change what is learned

    @staticmethod
    def fsdp(optim: str) -> "Engine":
        """Describes FSDP, and refuses an --optim whose state it cannot split."""
        require_plain_adamw(optim, "FSDP", "Remove it, or use one device.")
        return Engine(Sharding(stage=3))
