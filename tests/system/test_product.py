"""What a newcomer meets: the README's commands, the tools, a copied recipe, and the installed package."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from tests import reference
from tests.harness import ROOT, command, refused, run
from tests.reference import chat_rows, stock_model, with_adapter
from tests.resumable import RECIPES
from tests.tiny import make_tokenizer


def shell(command, cwd, stdin="", **environment):
    done = subprocess.run(
        command, shell=True, cwd=cwd, env=os.environ | environment, input=stdin, capture_output=True, text=True
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def checkout(tmp_path):
    for name in ("common", "fast_lm", "llm_recipes", "recipes", "ds_configs", "launch", "examples"):
        shutil.copytree(ROOT / name, tmp_path / "checkout" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("Makefile", "README.md", "LICENSE", "pyproject.toml", "requirements.txt"):
        shutil.copy(ROOT / name, tmp_path / "checkout")
    return tmp_path / "checkout"


def test_the_commands_of_the_readme(checkout, model_of):
    blocks = [block for block in code_blocks("README.md", "bash") if "glaive" not in block]  # that one takes minutes
    commands = [line.split("  #")[0].strip() for block in blocks for line in block.splitlines()]
    commands.remove("make test")  # this is it
    outputs = {}
    for line in commands:
        suffix = f" --model {model_of()}" if line.startswith("bash") else ""
        outputs[line.split()[1]] = shell(line + suffix, checkout, "Hello\n", MODEL=str(model_of()), PYTHONPATH="")
    assert "model-written sample" in outputs["qlora-moe"] and "as tested" in outputs["doctor"]
    assert "tuned> " in outputs["chat"] and "base> " in outputs["chat"]
    assert re.search(r"use_lora +False +True", outputs["compare"]) and "seed" not in outputs["compare"]
    assert (checkout / "compare.png").stat().st_size > 10_000
    shell("make compare RUNS='runs/first runs/second' ARGS='--output other.png'", checkout, PYTHONPATH="")
    assert (checkout / "other.png").exists()
    assert "my_experiment.py --use_lora" in (checkout / "runs/second/final/README.md").read_text()
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert all(f"make {target} " in outputs["help"] for target in targets)


def test_the_worked_edit(model_of, pairs, tmp_path):
    source, changed = (ROOT / "recipes" / "coder_sft.py").read_text(), 0
    for block in code_blocks("docs/own_recipe.md", "diff"):
        old, new = ("".join(line[1:] for line in block.splitlines(True) if line[0] != sign) for sign in "+-")
        assert source.count(old) == 1
        source, changed = source.replace(old, new), changed + len(re.findall(r"^[+-]", block, re.MULTILINE))
    assert 0 < changed < 20
    (tmp_path / "mine.py").write_text(source)
    flags = {"stop_weight": 5, "max_steps": 3, "learning_rate": 2e-3, "lr_scheduler_type": "constant", "ranks": 2}
    result = run(tmp_path / "mine.py", model=model_of(), output_dir=tmp_path / "run", cwd=tmp_path, **pairs, **flags)

    def weighted(model, rows):
        weights = torch.ones(model.config.vocab_size).index_fill(0, torch.tensor(1), 5)
        losses = [
            F.cross_entropy(
                model(torch.tensor([ids])).logits[0, :-1], torch.tensor(labels[1:]), weights, reduction="sum"
            )
            for ids, labels in rows
        ]
        return sum(losses) / sum(label != -100 for _, labels in rows for label in labels)

    steps = reference.steps_of(chat_rows(pairs["data"]), 3, seed=42)
    expected = reference.train(stock_model(model_of()), steps, steps[0], [2e-3] * 3, loss_of=weighted)
    for key in ("train/loss", "train/grad_norm"):
        assert result.series(key) == pytest.approx(expected[key], rel=1e-4)
    # One rank speaks, in plain lines, and ends with the outcome, its place and the next command.
    assert result.output.count("Starting in") == 1 and not re.search(r"\r|\x1b|(?i:warning)", result.output)
    assert [line.split()[0] for line in result.output.splitlines()[-3:]] == ["Done:", "The", "Next:"]

    (tmp_path / "mine.py").write_text(source.replace("stop_weight, 1.0)", "stop_weight, 2.0)"))
    again = refused(
        tmp_path / "mine.py", model=model_of(), output_dir=tmp_path / "run", **pairs, **flags | {"ranks": 1}
    )
    assert "--accept edited_recipe" in again


def test_chat_answers_as_stock_peft_does_in_the_trained_template(model_of, pairs, tmp_path):
    flags = {"prompt_format": "plain", "learning_rate": 0.02, "max_steps": 6}
    result = run("qlora_moe", model=model_of("mixtral"), output_dir=tmp_path, **pairs, **flags)
    typed = "import io, sys; sys.stdin = io.StringIO('7 red\\n')"
    output = command("chat", result.final, "--base", "--max_new_tokens", 8, before=typed)
    tokenizer = make_tokenizer()
    ids = torch.tensor([tokenizer.encode("<s>User: 7 red\nAssistant:")])
    for name, model in (
        ("base", stock_model(model_of("mixtral"), 4)),
        ("tuned", with_adapter(stock_model(model_of("mixtral"), 4), result.final)),
    ):
        answer = model.generate(input_ids=ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
        assert f"{name}> {tokenizer.decode(answer, skip_special_tokens=True)}\n".replace("\r", "\n") in output
    assert "not a run folder" in command("chat", tmp_path / "nothing", expect=2)


def test_the_installed_package_runs_outside_the_checkout(checkout, model_of, tmp_path):
    pip = f"{sys.executable} -m pip --quiet"
    shell(
        "git init -q . && git add . && git -c user.name=test -c user.email=test@example.com commit -qm test", checkout
    )
    shell(f"{pip} install --no-deps --target from-git git+file://{checkout}", tmp_path)
    shell(f"{pip} wheel --no-deps {checkout} && {pip} install --no-deps --target from-wheel *.whl", tmp_path)
    site = tmp_path / "from-wheel"

    def files(root):
        return {
            str(path.relative_to(root)).removeprefix("llm_recipes/bundled/"): path.read_bytes()
            for name in ("common", "fast_lm", "llm_recipes", "recipes", "ds_configs", "launch", "examples")
            for path in (root / name).rglob("*.*")
            if path.suffix != ".pyc"
        }

    assert files(site) == files(tmp_path / "from-git") == files(checkout)
    top_level = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    assert top_level == {"bin", "common", "fast_lm", "llm_recipes", "recipes"}
    assert sorted(os.listdir(site / "bin")) == sorted(os.listdir(tmp_path / "from-git" / "bin"))
    shutil.rmtree(checkout)
    shutil.copy(site / "recipes" / "zero_lora.py", tmp_path / "mine.py")
    # The forked process has the checkout's modules; drop them, so that the installed ones are what runs.
    installed = (
        f"import sys; sys.path.insert(0, '{site}'); [sys.modules.pop(name) for name in list(sys.modules) if "
        "name.split('.')[0] in ('common', 'fast_lm', 'llm_recipes')]; sys.meta_path.pop(0)"
    )
    for script in [*(site / "bin" / name.replace("_", "-") for name in RECIPES), tmp_path / "mine.py"]:
        result = run(script, model=model_of(num_hidden_layers=8), max_steps=1, cwd=tmp_path, before=installed)
        assert "Done:" in result.output
    assert all(str(site) in path.read_text() for path in tmp_path.glob("runs/*/run.json"))

    (home := tmp_path / "it's my folder").mkdir()
    place = {"PYTHONPATH": str(site), "PATH": f"{site}/bin:{os.environ['PATH']}"}
    assert "ok   Libraries: all" in shell("llm-recipes doctor", home, **place)
    output = shell("llm-recipes new qlora_moe 'my edits/dpo' --edit dpo", home, **place)
    output = shell(f"{output.partition('Next: ')[2].strip()} --model {model_of()} --output_dir 'a b'", home, **place)
    assert "tuned> " in shell(output.partition("Next: ")[2], home, "Hello\n", **place)
    assert str(site) in (home / "a b" / "run.json").read_text()


def test_help_imports_no_library():
    code = "import sys; from llm_recipes import cli; cli.make_parser().format_help(); print('torch' in sys.modules)"
    assert shell(f'{sys.executable} -c "{code}"', ROOT) == "False\n"


def test_the_tutorial(checkout, model_of):
    """On a tiny model, with a few steps; without the commands that need llama.cpp."""
    for block in (block for block in code_blocks("docs/tutorial.md", "bash") if "llama" not in block):
        for line in block.replace("\\\n", "").splitlines():
            words = shlex.split(line.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model_of())), comments=True)
            if words[:2] == ["llm-recipes", "launch"]:
                assert "Done:" in run(words[2], *words[3:], max_steps=2, cwd=checkout).output
            elif words[0] == "cp":
                shell(line, checkout)
            elif words[0] == "llm-recipes":
                command(*words[1:], cwd=checkout, before="import io, sys; sys.stdin = io.StringIO('Hi')")
    assert (checkout / "scores.json").exists() and (checkout / "router-adapter" / "README.md").exists()


@pytest.mark.parametrize("recipe", RECIPES)
def test_help_is_grouped_and_every_recipe_plans_from_a_config_alone(recipe, shared, tmp_path):
    text = run(recipe, "--help").output
    assert all(f"\n{group}:\n" in text for group in ("this recipe", "model", "data", "schedule", "run"))
    assert len(text.splitlines()) < 130 and not re.search(r"^  --\w+ +(\[.*\])?$", text, re.MULTILINE)
    shutil.copy(shared / "configs" / "Llama-3.1-8B.json", tmp_path / "config.json")
    large, small = (
        run(recipe, "--dry_run", model=tmp_path, plan_gpus=2, gpu_memory_gb=size, output_dir=tmp_path / str(size))
        for size in (400, 4)
    )
    assert large.plan["parameters"] == 8_030_261_248 and large.plan["fits"] and not small.plan["fits"]
    assert "does not fit. It would not fit with any flag" in small.output


def test_a_yaml_file_sets_defaults(model_of, pairs, tmp_path):
    (tmp_path / "flags.yaml").write_bytes(
        "learning_rate: 1e-3\r\nseq_length: 8\r\nsystem_prompt: 007\r\nseed: 1\r\ndry_run: yes\r\n".encode("utf-16")
    )
    result = run(
        "zero_lora", config=tmp_path / "flags.yaml", model=model_of(), output_dir=tmp_path, max_length=500, **pairs
    )
    assert "system\n007<|im_end|>" in result.output and result.plan["rows"] == 10
    (tmp_path / "flags.yaml").write_text("learning_rat: 1")
    assert "Did you mean --learning_rate?" in refused("zero_lora", config=tmp_path / "flags.yaml")


def test_doctor_names_the_fix(checkout):
    pins = checkout / "requirements.txt"
    pins.write_text(re.sub(r"tqdm==\S+", "tqdm==0.1", pins.read_text()) + "no-such-library==1\n")
    command = [sys.executable, checkout / "llm_recipes" / "doctor.py"]
    done = subprocess.run(command, env=os.environ | {"PATH": ""}, capture_output=True, text=True)
    assert done.returncode == 1
    for words in ("-> install g++", "tested with 0.1", "no-such-library is missing", "-> run `make setup`"):
        assert words in done.stdout


def test_a_run_that_will_not_fit_warns_before_it_loads(model_of, pairs, tmp_path):
    small = "import psutil, types; psutil.virtual_memory = lambda: types.SimpleNamespace(total=2**28)"
    output = run("qlora_moe", model=model_of("mixtral"), output_dir=tmp_path, max_steps=1, before=small, **pairs).output
    assert output.index("the run needs about") < output.index("Quantised ")
