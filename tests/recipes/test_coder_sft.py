import json

import pytest
import torch
from safetensors.torch import load_file

from tests import reference
from tests.harness import ROOT, refused, run
from tests.reference import BF16, assert_same_run, chat_rows, stock_model, with_adapter
from tests.tiny import make_pairs, write_jsonl

STEPS, RATE = 4, 2e-3
LORA = {"use_lora": True, "lora_dropout": 0, "modules_to_save": "embed_tokens,lm_head"}
MODES = {"full": {}, "lora": LORA, "4-bit": LORA | {"bits": 4}, "8-bit": LORA | {"bits": 8, "modules_to_save": "none"}}
ENGINES = {
    "alone": {"micro_batch_size": 3},
    "ddp": {"ranks": 2, "micro_batch_size": 1, "gradient_checkpointing": True},
    "zero2": {"ranks": 2, "deepspeed": "ds_configs/zero2.json"},
    "zero3": {"ranks": 2, "deepspeed": "ds_configs/zero3.json", "micro_batch_size": 1, "gradient_checkpointing": True},
}


@pytest.fixture(scope="module")
def train(model_of, pairs, tmp_path_factory):
    def train(*words, launch=run, recipe="coder_sft", **flags):
        defaults = {"model": model_of(), "output_dir": tmp_path_factory.mktemp("run"), **pairs}
        return launch(
            recipe, *words, **defaults | {"max_steps": STEPS, "learning_rate": RATE, "weight_decay": 0.1} | flags
        )

    return train


@pytest.fixture(scope="module")
def check(train, pairs):
    """Holds a run to the reference, and reloads its result in stock transformers or peft."""
    references = {}

    def check(folder, mode, tolerance=reference.FP32, **flags):
        def load(final):
            return (
                with_adapter(stock_model(folder, MODES[mode].get("bits")), final) if MODES[mode] else stock_model(final)
            )

        held_out = chat_rows(pairs["eval_data"])
        if (folder, mode) not in references:
            model = load(train(model=folder, learning_rate=0, max_steps=1, **MODES[mode]).final)
            steps, rates = (
                reference.steps_of(chat_rows(pairs["data"]), STEPS, seed=42),
                [RATE * (1 - step / STEPS) for step in range(STEPS)],
            )
            references[folder, mode] = reference.train(model, steps, held_out, rates, 1.0, 0.1, decay_vectors=False)
        result = train(model=folder, **MODES[mode], **flags)
        assert_same_run(result, references[folder, mode], tolerance)
        reloaded = reference.mean_loss(load(result.final), held_out).item()
        assert reloaded == pytest.approx(result.series("eval/loss")[-1], rel=tolerance["loss"])
        return result

    return check


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("mode", ["full", "lora", "4-bit"])
def test_equals_the_reference_under_every_engine(mode, engine, check, model_of):
    result = check(model_of(), mode, **ENGINES[engine])
    assert ("quantised" in result.output) == (mode == "4-bit")


@pytest.mark.parametrize(
    ("mode", "engine"), [("full", "zero3"), ("lora", "zero3"), ("lora", "alone"), ("4-bit", "ddp")]
)
def test_tied_embeddings_stay_tied(mode, engine, check, model_of):
    tensors = reference.final_tensors(check(model_of(tie_word_embeddings=True), mode, **ENGINES[engine]))
    if mode == "full":
        assert "lm_head.weight" not in tensors
    else:
        assert torch.equal(
            tensors["base_model.model.lm_head.weight"], tensors["base_model.model.model.embed_tokens.weight"]
        )


@pytest.mark.parametrize(("mode", "engine"), [("full", "ddp"), ("lora", "alone"), ("4-bit", "zero3")])
def test_bf16_stays_close(mode, engine, check, model_of):
    check(model_of(), mode, BF16, dtype="bf16", **ENGINES[engine])


def test_8_bits_and_zero0_and_a_stock_attention(check, model_of):
    assert "% of the weights are quantised to 8 bits" in check(model_of(), "8-bit").output
    check(model_of(), "full", deepspeed="ds_configs/zero0.json", ranks=2)
    assert "padded batches" in check(model_of(), "full", attn_implementation="eager").output


@pytest.mark.parametrize("mode", ["lora", "4-bit"])
def test_deepseek_v2_with_the_default_targets(mode, check, model_of):
    result = check(model_of("deepseek_v2"), mode, **ENGINES["zero3"])
    assert "3 x kv_a_proj_with_mqa" in result.output and "2 x experts" in result.output


PUBLISHED = (
    "--num_train_epochs 3 --model_max_length 1024 --per_device_train_batch_size 16 --per_device_eval_batch_size 1 "
    "--gradient_accumulation_steps 4 --evaluation_strategy no --save_strategy steps --save_steps 100 "
    "--save_total_limit 100 --learning_rate 2e-5 --warmup_steps 10 --logging_steps 1 --lr_scheduler_type cosine "
    "--gradient_checkpointing True --report_to tensorboard --bf16 True --local_rank=0"
)
QLORA = " --use_lora True --bits 4 --max_grad_norm 0.3 --double_quant --lora_r 64 --lora_alpha 16 --quant_type nf4"
AUTO = dict.fromkeys(
    ("gradient_accumulation_steps", "gradient_clipping", "train_batch_size", "train_micro_batch_size_per_gpu"), "auto"
)
OFFLOAD = {"device": "cpu", "pin_memory": True}
THEIR_ZERO3 = AUTO | {
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    "scheduler": {"type": "WarmupLR",
                  "params": dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps"), "auto")},
    "zero_optimization": {
        "stage": 3, "offload_optimizer": OFFLOAD, "offload_param": OFFLOAD, "overlap_comm": True,
        "contiguous_gradients": True, "sub_group_size": 1e9, "stage3_max_live_parameters": 1e9,
        "stage3_max_reuse_distance": 1e9, "stage3_gather_16bit_weights_on_model_save": True,
        "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
    },
    "steps_per_print": 20,
}  # fmt: skip
THEIR_ZERO2 = AUTO | {
    "bf16": {"enabled": True},
    "zero_optimization": {
        "stage": 2, "allgather_partitions": True, "overlap_comm": True, "reduce_scatter": True,
        "contiguous_gradients": True, "allgather_bucket_size": 1e8, "reduce_bucket_size": 1e8,
    },
}  # fmt: skip


@pytest.mark.parametrize(
    ("line", "ds_config"),
    [
        (PUBLISHED, "zero3_offload.json"),
        (PUBLISHED, THEIR_ZERO3),
        (PUBLISHED + QLORA, "zero2.json"),
        (PUBLISHED + QLORA, THEIR_ZERO2),
    ],
    ids=["full-ours", "full-theirs", "qlora-ours", "qlora-theirs"],
)
def test_the_published_launch_lines(line, ds_config, model_of, tmp_path):
    data = write_jsonl(
        tmp_path / "data.json", [{"instruction": row["prompt"], "output": row["response"]} for row in make_pairs(6)]
    )
    path = (
        ROOT / "ds_configs" / ds_config
        if isinstance(ds_config, str)
        else write_jsonl(tmp_path / "ds.json", [ds_config])
    )
    paths = {"model_name_or_path": model_of(), "data_path": data, "output_dir": tmp_path / "out", "deepspeed": path}
    result = run("coder_sft", *line.split(), ranks=2, **paths)
    assert result.plan["rows"] == 6 and [line["step"] for line in result.metrics] == [1, 2, 3]
    assert ("overrides --lr_scheduler_type" in result.output) == (ds_config is THEIR_ZERO3)
    assert list(result.folder.rglob("events.out.tfevents.*"))
    if QLORA in line:
        assert json.loads((result.final / "adapter_config.json").read_text())["r"] == 64
        with_adapter(stock_model(model_of()), result.final)
    else:
        assert not torch.equal(
            stock_model(result.final).lm_head.weight, stock_model(model_of()).lm_head.weight.bfloat16().float()
        )


def test_one_row_works_and_a_finished_run_is_not_trained_again(train, tmp_path):
    flags = {"data": write_jsonl(tmp_path / "one.jsonl", make_pairs(1)), "eval_data": None, "ranks": 2}
    first = train(**flags)
    losses = first.series("train/loss")
    assert len(losses) == STEPS and losses[-1] < losses[0] and "[[" in first.output
    written = {path: path.stat().st_mtime_ns for path in first.folder.rglob("*")}
    assert "is finished" in train(output_dir=first.folder, **flags).output
    assert written == {path: path.stat().st_mtime_ns for path in first.folder.rglob("*")}


def test_the_instruction_format(train, tmp_path):
    data = write_jsonl(tmp_path / "one.jsonl", [{"instruction": " Add. ", "output": "a + b"}])
    result = train(data=data, prompt_format="instruction", system_prompt="Be brief.", dry_run=True)
    assert "\nBe brief.\n### Instruction:\nAdd.\n### Response:\n[[a + b\n<|im_end|>]]\n" in result.output


def test_callbacks_work_and_keep_their_state_over_a_resume(train, tmp_path):
    source = (ROOT / "recipes" / "coder_sft.py").read_text()
    copy = tmp_path / "early.py"
    copy.write_text(
        source.replace("callbacks=[]", "callbacks=[__import__('transformers').EarlyStoppingCallback(2, 100.0)]")
    )
    flags = {"recipe": copy, "eval_steps": 1, "max_steps": 9, "load_best_model_at_end": True, "keep_checkpoints": 1}
    in_full = train(**flags)
    resumed = train(output_dir=train(stop_after_steps=1, **flags).folder, **flags)
    assert 1 < len(in_full.series("train/loss")) < 9 and resumed.series("train/loss") == in_full.series("train/loss")
    reference.assert_same_weights(resumed, load_file(in_full.final / "model.safetensors"), exact=True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"bits": 4}, "Add --use_lora"),
        ({"label_smoothing_factor": 0.1}, "--label_smoothing_factor is not supported"),
        ({"use_lora": True, "trainable": "q_proj,w1"}, "'w1' matches no module"),
        ({"use_lora": True, "modules_to_save": "pooler"}, "'pooler' is missing"),
        ({"bf16": True}, "both bf16 and fp32"),
        ({"optim": "fastest"}, "--optim"),
        ({"deepspeed": "nowhere.json"}, "No DeepSpeed config at nowhere.json"),
    ],
    ids=str,
)
def test_mistakes_exit_2_with_the_fix(flags, words, train):
    assert words in train(launch=refused, **flags)
