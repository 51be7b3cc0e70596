"""Works out what a run starts from, and makes the choices that its config has left open."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from common import ranks
from common.checks import Finding
from common.console import quiet, say, warn
from common.data.data_sets import hub_name, look_up_commit
from common.data.tokenizer import asked_tokens
from common.errors import UserError
from common.files import file_digest
from common.flags import DTYPE_NAMES, Flags, LanguageModelFlags, RecipeFlags
from common.origin import InitialAdapter, ModelSource, Origin
from common.run.identity import is_same_value
from common.run.record import MODEL, has_recorded_model
from common.run.result import ResultFiles, find_result, is_tuned_model, locate, new_token_ids, record_of
from common.run.settings import HIDDEN

SAMPLES = Path(__file__).parents[1] / "data" / "samples"
PROMPT_FLAGS = ("system_prompt", "chat_template_kwargs", "rope_scaling")


def resolve(
    config: RecipeFlags, folder: Path | None = None, record: dict[str, Any] | None = None, is_resumed: bool = False
) -> None:
    """Fills in the config's `None`s, and sets `config.found`. `record` is that of a stored run in the run's `folder`.

    A flag takes the first value that it is offered: the stored run's, that of the result which the run builds on, the
    bundled sample's, or its `auto`."""
    record = record or {}
    left_open = config.open_flags()
    if record:
        _keep_stored_values(config, record)
    adapter = _open_initial_adapter(config, record, is_resumed)
    if not (config.data or config.mix):
        _use_sample(config)
    config.choose_automatic_values()
    config.choose(dtype=DTYPE_NAMES[config.compute_dtype])

    target = _open_target(config)
    earlier = target or (adapter and adapter.files)
    if not record:
        settings = earlier.flags.values() if earlier else record_of(Path(config.model).expanduser()).get("settings", {})
        for name in config.choose(**{name: settings.get(name) for name in PROMPT_FLAGS}):
            say(f"Keeping the earlier --{name}. To drop it, give --{name} ''.")

    config.found = Origin(
        base=_base(config, record, earlier)._replace(only_tokenizer=config.only_tokenizer),
        folder=folder,
        record=record,
        is_resumed=is_resumed,
        left_open=left_open,
        initial_adapter=adapter,
        initial_checksums=_initial_checksums(config, record, is_resumed),
        target=target,
        data_commits=ranks.on_main(lambda: _data_commits(config, record)),
        kept_stock=target.flags.found.kept_stock if target else tuple(record.get("kept_stock", ())),
    )
    tokens = [*(adapter.tokens if adapter else []), *asked_tokens(config)]
    tokens += [token for token in (record.get("layers") or {}).get("tokens", ()) if token not in tokens]  # stop tokens
    config.found = replace(config.found, added_tokens=new_token_ids(config, tokens))


def _keep_stored_values(config: RecipeFlags, record: dict[str, Any]) -> None:
    """Gives the config what a stored run has chosen. The data is not among that: it may move, and is compared."""
    values = config.values()
    kept = set(record["chosen"]) - {"data", "eval_data"}
    if config.learning_rate not in (None, record["settings"]["learning_rate"]):  # a given rate is that of all weights
        kept.discard("full_learning_rate")
    for name in sorted(values.keys() & kept):
        stored = record["settings"][name]
        if config.is_open(name):
            setattr(config, name, stored)
            continue
        # A default that the run's release ignored: the recipe still states it, but the run trained with another value.
        was_ignored = is_same_value(record["request"].get(name), values[name])
        if was_ignored and not is_same_value(stored, values[name]) and not str(stored).startswith(HIDDEN):
            say(f"Keeping this run's --{name} {stored}; a new run would have {values[name]}.")
            setattr(config, name, stored)
            config.given.discard(name)
    used_sample = "data" in record["chosen"] and record["settings"]["data"] != record["request"]["data"]
    if used_sample and config.data and config.data == record["request"]["data"]:
        say(f"Keeping this run's bundled sample; a new run would read {config.data}.")
        config.data = None


def _use_sample(config: RecipeFlags) -> None:
    config.data = str(SAMPLES / config.sample)
    if not config.plans_for_other_hardware:  # a plan is for a real run's settings
        listed = " ".join(f"--{name} {value}" for name, value in config.choose(**config.sample_settings).items())
        say(f"No --data given: using the bundled, model-written sample {config.sample}. {listed}")


def _open_result(config: Flags, name: str, **given: Any) -> ResultFiles:
    trust = config.trust_remote_code or None
    return find_result(name, trust_remote_code=trust, cache_dir=config.cache_dir, dry_run=config.dry_run, **given)


def _open_initial_adapter(config: RecipeFlags, record: dict[str, Any], is_resumed: bool) -> InitialAdapter | None:
    """Reads --init_adapter, whose base is the choice for --model."""
    name = config.init_adapter
    if not name:
        return None
    if is_resumed and record.get("layers"):
        config.choose(model=record["settings"]["model"])
        return InitialAdapter(record["layers"]["tokens"], record["layers"]["chat_template"])

    files = _open_result(config, str(locate(name, exact=True)), model=config.model, revision=config.revision)
    if files.is_draft or not (files.is_adapter or files.is_checkpoint):
        raise UserError(f"{name} has no adapter. To train a full model further, give it as --model.")
    config.choose(model=files.flags.model)
    return InitialAdapter(*files.tokens_and_template, files)


def _open_target(config: RecipeFlags) -> ResultFiles | None:
    """Opens a --model that is a run or an adapter. A recipe that has --init_adapter takes those there instead."""
    if isinstance(config, LanguageModelFlags) or config.only_tokenizer or not is_tuned_model(config.model):
        return None
    return _open_result(config, config.model)


def _base(config: RecipeFlags, record: dict[str, Any], earlier: ResultFiles | None) -> ModelSource:
    """Returns the base model. A stored run keeps its commit, even if the branch has moved."""
    base = earlier.flags.base if earlier else ModelSource(config.model)
    if record and (record["settings"]["model"], record["settings"].get("revision")) == (base.name, config.revision):
        return ModelSource(base.name, record.get("model_commit"))
    return ModelSource(base.name, config.revision or base.revision)


def _data_commits(config: RecipeFlags, record: dict[str, Any]) -> dict[str, str]:
    """Returns the commit of each hub data set. A stored run keeps those that it began with."""
    is_same_revision = record and record["settings"].get("data_revision") == config.data_revision
    commits = dict(record.get("data_commits", {})) if is_same_revision else {}
    for match in filter(None, map(hub_name, config.train_sources + config.eval_sources)):
        with contextlib.suppress(Exception):  # reading the data fails too, and gives the cause
            if match[1] not in commits and (commit := look_up_commit(match[1], config)):
                commits[match[1]] = commit
    return commits


def other_base(config: RecipeFlags) -> list[Finding]:
    """Returns the check that fails if a new run puts --init_adapter on other weights than it was trained on."""
    adapter = config.found.initial_adapter
    record = adapter.files.record if adapter and adapter.files and not config.found.record else {}
    if MODEL not in record.get("identity", {}) or has_recorded_model(record, config.base, config.cache):
        return []
    trained_from = record["settings"]["model"]
    message = f"{config.init_adapter} was trained on {trained_from}, and {config.model} has other weights."
    return [Finding("other_base", f"{message} Give the first as --model.")]


def files_digest(folder: Path) -> list[str]:
    """Returns the checksums of an adapter, of a checkpoint's list of checksums, or of a draft."""
    patterns = ("adapter_*", "checkpoint.json", "*.safetensors", "*.bin")
    files = next(filter(None, (sorted(folder.glob(pattern)) for pattern in patterns)), [])
    return [file_digest(path) for path in files]


def _initial_checksums(config: RecipeFlags, record: dict[str, Any], is_resumed: bool) -> list[str] | None:
    """Returns the checksums of the weights that the run began from, and warns if those have changed since."""
    name = config.init_adapter or getattr(config, "init_draft", None)
    if not name:
        return None
    stored = now = record.get("initial_checksums")
    if is_resumed:
        with contextlib.suppress(UserError, OSError), quiet():  # they may be gone
            now = files_digest(locate(name, exact=True))
        fix = "To use it as it is now, give another --output_dir."
    else:
        with quiet():
            now = files_digest(locate(name, exact=True))
        fix = "The run has no complete checkpoint, so it starts again from what is there now."
    if stored and now != stored:
        warn(f"{name} has changed since this run began from it. {fix}")
    return stored if is_resumed else now


def starts_from(config: Flags, name: str) -> Path | None:
    """Returns the folder of the weights that `name` gives a new run; None if the run resumes from a checkpoint."""
    return None if config.found.is_resumed else locate(name, exact=True)
