"""What a run starts from. `common.run.resolve` makes it, and the config carries it as `config.found`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple


class ModelSource(NamedTuple):
    """Where a model's files are."""

    name: str  # a folder or a hub id
    revision: str | None = None  # of a hub model
    only_tokenizer: bool = False  # the recipe brings its own model, so no config or weights are read


class InitialAdapter(NamedTuple):
    """What --init_adapter holds. A resumed run has no `files`, since its checkpoint and its record hold it all."""

    tokens: list[str]
    chat_template: Any
    files: Any = None  # its `ResultFiles`


@dataclass(frozen=True)
class Origin:
    """The base model, the stored run or the initial weights, and the flags that were left to the run."""

    base: ModelSource | None = None
    folder: Path | None = None  # the run folder
    record: Mapping[str, Any] = field(default_factory=dict)  # run.json of a stored run; empty for a new one
    is_resumed: bool = False  # whether there is a complete checkpoint to resume from
    left_open: frozenset[str] = frozenset()  # the flags that were None, so that the run chooses them
    initial_adapter: InitialAdapter | None = None
    initial_checksums: list[str] | None = None  # of the files of --init_adapter or --init_draft
    target: Any = None  # the `ResultFiles` of a --model that is an adapter on `base`
    added_tokens: Mapping[int, list[int]] = field(default_factory=dict)  # each new id -> the ids that spelled it
    data_commits: Mapping[str, str] = field(default_factory=dict)  # of the hub's data sets
    kept_stock: tuple[str, ...] = ()  # parts of the model that a stored run left as transformers built them

    @property
    def is_new(self) -> bool:
        """Whether the folder holds no run yet. A run whose checkpoints are all damaged is neither new nor resumed."""
        return not self.record
