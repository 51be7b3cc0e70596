"""Uses what the recipes have trained. PATH is a run, finished or not, a checkpoint, an export or a peft adapter."""

import argparse
import importlib
import sys

from common.errors import UserError

DTYPES = ("fp32", "bf16", "fp16")


def make_parser() -> argparse.ArgumentParser:
    """Returns the parser. It imports no library, so that --help answers at once."""
    parser = argparse.ArgumentParser("llm-recipes", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, takes_result: bool = True) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        if takes_result:
            own.add_argument("path", metavar="PATH", help="a run, a checkpoint, an export or a peft adapter")
            own.add_argument("--model", help="where the base model is now, if it has moved")
            own.add_argument("--trust_remote_code", action="store_const", const=True, help="run the model's own code")
            own.add_argument("--accept", help="names of failed checks to go on despite; an error gives the name")
        return own

    chat, evaluate = (
        command("chat", "talk to a result; each line is a message"),
        command("eval", "score a result on a file"),
    )
    for own in (chat, evaluate):
        own.add_argument("--base", action="store_true", help="show the base model beside it")
        own.add_argument("--dtype", choices=DTYPES, help="default: the run's")
        own.add_argument(
            "--unquantized", action="store_true", help="load a QLoRA result's base in full, as a merge has it"
        )
    chat.add_argument("--max_new_tokens", type=int, default=256)
    chat.add_argument("--temperature", type=float, default=0.0, help="0 is greedy")
    evaluate.add_argument("--data", required=True, help="rows in any form that the recipes read")
    evaluate.add_argument("--output", help="JSON file for the scores and every answer")
    evaluate.add_argument("--url", help="score the answers of a server instead, such as http://localhost:8080/v1")
    evaluate.add_argument("--served_model", help="which of the server's models, if it has several")
    evaluate.add_argument("--score", default="exact", help="exact, number, tool_call, none, or FILE.py:function")
    evaluate.add_argument("--turns", choices=("last", "all"), default="last", help="the answers of a chat to score")
    evaluate.add_argument(
        "--max_new_tokens",
        type=int,
        help="default: twice the expected tokens and 16; at least 256, unless the score is exact",
    )
    evaluate.add_argument("--eval_split", "--data_split", help="of a data set; default: validation or test")
    evaluate.add_argument("--data_revision", help="of a hub data set")
    for name in ("prompt_field", "response_field", "messages_field", "text_field", "system_prompt", "encoding"):
        evaluate.add_argument(f"--{name}", help="as in the recipes; default: the run's")
    evaluate.add_argument("--max_samples", type=int, help="rows to keep after a shuffle")
    evaluate.add_argument("--max_length", type=int, help="tokens in a window of plain text; no chat is cut")
    evaluate.add_argument("--micro_batch_size", type=int, default=8, help="rows at a time")

    export = command("export", "write a result for another program")
    export.add_argument("--format", choices=("merged", "peft", "vllm", "sglang", "gguf"), required=True)
    export.add_argument("--output_dir", required=True)
    export.add_argument("--llama_cpp", help="for gguf: llama.cpp's folder, unless its programs are on the path")
    export.add_argument("--quantize", help="for gguf: one of llama-quantize's types, such as Q8_0 or Q4_K_M")
    export.add_argument("--push_to_hub", metavar="REPO", help="also upload it as OWNER/NAME, which is private")
    export.add_argument("--public", action="store_true", help="let that repository be public")
    merge = command("merge", "fold an adapter into its base: export --format merged")
    merge.add_argument("--output_dir", help="default: merged/ in the run folder")
    for own in (export, merge):
        own.add_argument("--dtype", choices=DTYPES, help="of a full model; default: the base's own format")
        own.add_argument(
            "--onto_quantized", action="store_true", help="merge a QLoRA result onto its base's 4-bit values"
        )

    compare = command("compare", "plot runs together, and list the settings that differ", False)
    compare.add_argument("runs", nargs="*")
    compare.add_argument("--output", default="compare.png")
    compare.add_argument("--metric", nargs="+", help="plot only these, such as eval/score train/tokens_per_second")
    command("doctor", "check Python, the compiler, the GPUs and the libraries", False)
    new = command("new", "copy a recipe to edit", False)
    new.add_argument("recipe", help="such as coder_sft")
    new.add_argument("name", help="of the copy, such as my_experiment")
    new.add_argument("--edit", help="apply an example to the copy, such as dpo or stock")
    launch = command("launch", "run a recipe on several ranks; the variables GPUS and NODES say how many", False)
    launch.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="[torchrun|accelerate|deepspeed|slurm] RECIPE [flags]"
    )
    return parser


def main(words: list[str] | None = None) -> None:
    arguments = make_parser().parse_args(words)
    module = importlib.import_module(f"llm_recipes.{arguments.command.replace('eval', 'evaluate')}")
    if arguments.command not in ("doctor", "new", "launch"):  # these work before torch is installed
        with importlib.import_module("common.entry").clear_errors(trains=False):
            return module.run(arguments)
    try:
        module.run(arguments)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
