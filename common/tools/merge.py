"""Folds a run's adapter into its base model, a tensor at a time, and writes a stock transformers model.

The update is added in fp32 to the unquantised base. Quantising the sum again would round most of it away.
"""

import argparse
import shutil
from pathlib import Path

from common.entry import clear_errors
from common.errors import UserError
from common.export.adapter import Adapter
from common.export.merged import write_model
from common.files import publish, read_json, stage
from common.flags import DTYPES, Flags
from common.run.folder import finished_run
from common.weights.hub import model_fingerprint, pin_revision
from common.weights.reader import Weights
from common.weights.skeleton import path_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run folder, or its final/")
    parser.add_argument("--output_dir", help="default: merged/ in the run folder")
    parser.add_argument("--model", help="where the base model is now, if it has moved")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    arguments = parser.parse_args()
    folder, record = finished_run(arguments.run)
    final, target = folder / "final", Path(arguments.output_dir or folder / "merged").resolve()
    if not (final / "adapter_config.json").exists():
        raise UserError(f"{final} holds no adapter, so there is nothing to merge. Use it as it is.")
    if target.exists() and any(target.iterdir()):
        raise UserError(f"{target} exists and is not empty. Name another folder with OUT=.")
    base = arguments.model or read_json(final / "adapter_config.json")["base_model_name_or_path"]
    pin_revision(record["settings"]["model"], record.get("model_commit"))
    if not arguments.model and model_fingerprint(base) != record["identity"]["model (fingerprint)"]:
        raise UserError(f"{base} has changed since this run. To merge into it all the same, give MODEL={base}.")
    weights = Weights(Flags(model=base, trust_remote_code=record["settings"]["trust_remote_code"]))
    adapter = Adapter(final, weights)

    staging = stage(target)
    head = path_of(weights.skeleton, weights.skeleton.get_output_embeddings())
    write_model(
        staging, weights, adapter.update, DTYPES[arguments.dtype], untie=bool(adapter.factors(f"{head}.weight"))
    )
    for path in final.iterdir():
        if not path.name.startswith("adapter_"):
            (shutil.copytree if path.is_dir() else shutil.copyfile)(path, staging / path.name)
    publish(target)
    print(f"Merged {len(adapter.keys):,} adapter tensors into the unquantised {base}: {target}")


if __name__ == "__main__":
    with clear_errors():
        main()
