"""`tokenise.py SIDE MODEL FILE FOLDER` tokenises a file, and prints the seconds that it took and the tokens.

SIDE is `recipes`, for whichever release is on the path, or `datasets`, for `datasets.map` with two processes.
"""

import sys
import time
from typing import Any

import datasets
import pyarrow.compute
from transformers import AutoTokenizer

from common.data.prepare import prepare_data
from common.data.tokenizer import load_tokenizer
from common.flags import Flags


def with_datasets(tokenizer: Any, file: str, folder: str) -> int:
    def encode(batch: dict[str, list[Any]]) -> dict[str, Any]:
        if "text" in batch:
            return {"input_ids": tokenizer(batch["text"], return_attention_mask=False)["input_ids"]}
        return {"input_ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)}

    if file.endswith(".txt"):
        rows = datasets.Dataset.from_text(file, cache_dir=folder, sample_by="paragraph")
    else:
        rows = datasets.Dataset.from_json(file, cache_dir=folder)
    encoded = rows.map(encode, batched=True, num_proc=2, remove_columns=rows.column_names)
    return pyarrow.compute.sum(pyarrow.compute.list_value_length(encoded.data["input_ids"])).as_py()


def main() -> None:
    side, model, file, folder = sys.argv[1:]
    flags = Flags(model=model, data=file, cache_dir=folder, eval_fraction=0)
    tokenizer = AutoTokenizer.from_pretrained(model) if side == "datasets" else load_tokenizer(flags)
    started = time.perf_counter()
    tokens = (
        with_datasets(tokenizer, file, folder) if side == "datasets" else prepare_data(flags, tokenizer).sizes.tokens
    )
    print(time.perf_counter() - started, tokens)


if __name__ == "__main__":
    main()
