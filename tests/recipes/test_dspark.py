"""The dspark edit of eagle_draft."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import Qwen3Config, Qwen3Model

from examples.eagle_draft import dspark
from fast_lm.inference.speculative import decode
from llm_recipes import new
from tests.decoders import make_decoder
from tests.harness import command, refused, run
from tests.reference import assert_same_run, assert_same_weights, chat_rows, stock_model
from tests.tiny import make_tokenizer

SIZES = {"draft_layers": 2, "block_size": 4, "markov_rank": 8, "anchors": 5}


@pytest.fixture(scope="module")
def base(model_of):
    return model_of(num_hidden_layers=8)


@pytest.fixture(scope="module")
def train(base, pairs, tmp_path_factory):
    script = tmp_path_factory.mktemp("script") / "my_draft.py"
    new.copy_recipe("eagle_draft", str(script), "dspark")

    def train(launch=run, **flags):
        defaults = {"model": base, "output_dir": tmp_path_factory.mktemp("run"), "max_steps": 4, "learning_rate": 0.01}
        return launch(script, **defaults | pairs | SIZES | flags)

    return train


@pytest.fixture(scope="module")
def trained(train):
    return train()


def plain_logits(folder, target, ids, anchor):
    """One block, by stock Qwen3 layers: the context stands before the block, and each layer gets it anew."""
    settings, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    stock = Qwen3Model(Qwen3Config.from_dict(settings, attn_implementation="eager"))
    assert stock.load_state_dict(tensors, strict=False).missing_keys == ["embed_tokens.weight"]
    states = target(torch.tensor([ids[:anchor]]), output_hidden_states=True).hidden_states
    fused = torch.cat([states[block + 1] for block in settings["target_layer_ids"]], -1) @ tensors["fc.weight"].T
    context = F.rms_norm(fused, fused.shape[-1:], tensors["hidden_norm.weight"], settings["rms_norm_eps"])
    size = settings["block_size"]
    x = target.model.embed_tokens(torch.tensor([[ids[anchor]] + [settings["mask_token_id"]] * (size - 1)]))
    angles = stock.rotary_emb(x, torch.arange(anchor + size)[None])
    for layer in stock.layers:
        both = torch.cat([context, layer.input_layernorm(x)], 1)
        x = x + layer.self_attn(both, position_embeddings=angles, attention_mask=None)[0][:, anchor:]
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    table = tensors["markov_head.markov_w1.weight"] @ tensors["markov_head.markov_w2.weight"].T
    return target.lm_head(stock.norm(x))[0], table


@torch.no_grad()
def test_the_held_out_loss_is_that_of_a_plain_implementation(trained, base, pairs):
    target, total, weights = stock_model(base), 0, 0
    for ids, labels in chat_rows(pairs["eval_data"]):
        row = dspark.Row.of(np.array(ids), np.array(labels), "")
        p = target(torch.tensor([ids])).logits[0].softmax(-1)
        anchors = dspark.draw_blocks(dspark.Config(**SIZES), row, 4, epoch=0).anchors.tolist()
        assert 0 < len(anchors) <= 5 and all(-100 not in labels[a : a + 2] for a in anchors)
        for anchor in anchors:
            logits, table = plain_logits(trained.final, target, ids, anchor)
            for slot, place in enumerate(range(anchor, min(anchor + 4, len(ids) - 2))):
                q = (logits[slot] + table[ids[place]]).softmax(-1)
                total += np.exp(-slot / 4) * (-0.1 * q[ids[place + 1]].log() + 0.9 * (q - p[place]).abs().sum())
                weights += np.exp(-slot / 4)
    assert trained.series("eval/loss")[-1] == pytest.approx(float(total / weights), rel=1e-4)


def test_two_ranks_a_resume_and_cached_features_equal_one_plain_rank(train, trained, tmp_path):
    flags = {"output_dir": tmp_path, "ranks": 2, "micro_batch_size": 1}
    train(stop_after_steps=2, **flags)
    assert_same_run(two := train(cache_features=True, gradient_checkpointing=True, **flags), trained)
    assert_same_weights(two, trained)


@torch.no_grad()
def test_decoding_drafts_as_a_plain_implementation_and_gives_the_targets_own_text(trained, base):
    config = dspark.Config(model=str(base), dtype="fp32", measure=str(trained.final))
    target = dspark.open_target(config)
    draft, stock, proposed = dspark.load_draft(config, target), stock_model(base), []
    prompt = make_tokenizer().encode("<|im_start|>user\n3 red<|im_end|>\n<|im_start|>assistant\n")
    expected = stock.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False, eos_token_id=None)[0].tolist()
    draft.norm.register_forward_hook(lambda module, inputs, states: proposed.append(states @ target.head_matrix.T))
    with target.loaded().stock():
        tokens, passes = decode(target, draft, prompt, 4, [], 12)
    assert prompt + tokens == expected and passes == len(proposed)
    blocks = [plain_logits(trained.final, stock, expected, anchor)[0] for anchor in range(len(prompt), len(expected))]
    for logits in proposed:
        assert any(torch.allclose(logits, block, atol=1e-4) for block in blocks)


def test_measure_samples_too(train, trained, tmp_path):
    train(measure=trained.folder, temperature=0.7, max_samples=2, max_new_tokens=8, output_dir=tmp_path)
    report = json.loads((tmp_path / "measure.json").read_text())
    assert report["chain"] == 4 and report["acceptance_length"] >= 1 and report["drafting_ms"] > 0


def test_a_warm_start_reads_speculators_layout_and_refuses_another_kind(train, trained, base, pairs, tmp_path):
    settings = json.loads((trained.final / "config.json").read_text())
    own = {key: settings.pop(key) for key in ("block_size", "mask_token_id", "markov_rank")}
    own["aux_hidden_state_layer_ids"] = [block + 1 for block in settings.pop("target_layer_ids")]
    (tmp_path / "config.json").write_text(
        json.dumps(own | {"transformer_layer_config": settings, "sample_from_anchor": True})
    )
    tensors = load_file(trained.final / "model.safetensors") | {"confidence_head.proj.bias": torch.zeros(1)}
    save_file(tensors, tmp_path / "model.safetensors")
    warm = train(init_draft=tmp_path, draft_layers=None, max_steps=1)
    assert warm.series("eval/loss")[0] == pytest.approx(trained.series("eval/loss")[-1], rel=1e-5)
    assert "is a DSpark draft" in refused("eagle_draft", model=base, init_draft=trained.final, cwd=tmp_path, **pairs)


def test_a_tuned_target_in_4_bits_that_no_engine_serves(train, model_of, pairs, tmp_path):
    run("qlora_moe", model=model_of("mixtral"), output_dir=tmp_path, max_steps=1, **pairs)
    result = train(model=tmp_path, regenerate=True, max_new_tokens=8, max_steps=1)
    assert "cannot be served by vLLM or SGLang or llama.cpp" in result.output and "quantised to 4 bits" in result.output


def test_a_target_whose_layers_have_heads_of_two_sizes(train, tmp_path):
    base = make_decoder(tmp_path / "base", "gemma4")
    result = train(model=base, max_steps=1)
    report = train(model=base, measure=result.folder, max_samples=2, max_new_tokens=8).folder / "measure.json"
    assert json.loads(report.read_text())["equal_to_greedy"] == 2


def test_a_merge_says_that_its_mtp_head_is_the_untuned_models(model_of, pairs, tmp_path):
    folder = shutil.copytree(model_of(), tmp_path / "base")
    save_file(
        load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.ones(2, 2)}, folder / "model.safetensors"
    )
    run("qlora_moe", model=folder, output_dir=tmp_path / "run", max_steps=1, **pairs)
    assert "MTP head (mtp.fc.weight" in command("merge", tmp_path / "run")
