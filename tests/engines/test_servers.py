"""A tuned SmolLM2-135M-Instruct in real Ollama and in llama.cpp's server."""

import contextlib
import json
import os
import socket
import subprocess
import time

import openai
import pytest

from tests.harness import command, run
from tests.tiny import write_jsonl

pytestmark = pytest.mark.engines
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks it up", "parameters": PARAMETERS}}]
CITIES = ["Oslo", "Lima", "Rome", "Cairo", "Paris", "Delhi"]


def plain(city):
    return [{"role": "user", "content": f"Praise {city}."}, {"role": "assistant", "content": f"Long live {city}!"}]


def with_call(city, arguments=lambda own: own):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments({"city": city})}}
    return [
        {"role": "user", "content": f"Is it warm in {city}?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "21 degrees"},
        {"role": "assistant", "content": f"{city} has 21 degrees."},
    ]


@pytest.fixture(scope="module")
def tuned(engines, tmp_path_factory):
    """A folder with the run, its GGUF export, held-out chats and our own answers to them."""
    folder = tmp_path_factory.mktemp("tuned")
    rows = [{"messages": plain(city)} for city in CITIES]
    rows += [{"messages": with_call(city), "tools": TOOLS} for city in CITIES]
    flags = {"data": write_jsonl(folder / "train.jsonl", rows), "eval_fraction": 0, "chat_template": "chatml_tools"}
    flags |= {"use_lora": True, "modules_to_save": "none", "lora_dropout": 0, "learning_rate": 2e-3, "dtype": "fp32"}
    flags |= {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "global_batch_size": 2, "max_steps": 24}
    run("coder_sft", output_dir=folder / "run", **flags)
    held_out = write_jsonl(folder / "test.jsonl", [{"messages": plain(city)} for city in ("Bern", "Quito")])
    command("eval", folder / "run", data=held_out, output=folder / "ours.json")
    export = {"format": "gguf", "dtype": "fp32", "llama_cpp": engines / "converter", "output_dir": folder / "gguf"}
    command("export", folder / "run", **export, env={"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{engines}/python"})
    return folder


@pytest.fixture(scope="module", params=["ollama", "llama.cpp"])
def client(request, engines, tuned):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    ollama, (weights,) = engines / "ollama" / "bin" / "ollama", (tuned / "gguf").glob("*.gguf")
    own = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_MODELS": f"{tuned}/models", "OLLAMA_NO_CLOUD": "1"}
    environment = os.environ | own | {"HOME": str(tuned)}
    words = [engines / "llama" / "bin" / "llama-server", "-m", weights, "--alias", "tuned", "--port", str(port)]
    words = [ollama, "serve"] if request.param == "ollama" else [*words, "--ctx-size", "1024", "--threads", "1"]
    server = subprocess.Popen(words, env=environment)
    try:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        for _ in range(120):
            with contextlib.suppress(openai.OpenAIError):
                client.models.list()
                break
            time.sleep(0.5)
        if request.param == "ollama":  # it lists the newest first, and that one answers in a single token
            (tuned / "Other").write_text('FROM tuned\nPARAMETER stop " "\n')
            for name, file in (("tuned", tuned / "gguf" / "Modelfile"), ("other", tuned / "Other")):
                subprocess.run([ollama, "create", name, "-f", file], env=environment, check=True)
        yield client
    finally:
        server.terminate()
        server.wait()


def ask(client, messages, **more):
    return client.chat.completions.create(model="tuned", messages=messages, temperature=0, max_tokens=60, **more)


def answers_in(path):
    return [sample["answer"] for sample in json.loads(path.read_text())["samples"]]


def test_it_gives_our_own_greedy_answer_and_stops(client, tuned):
    choices = [ask(client, plain(city)[:1]).choices[0] for city in ("Bern", "Quito")]
    assert [choice.message.content for choice in choices] == answers_in(tuned / "ours.json")
    assert [choice.finish_reason for choice in choices] == ["stop", "stop"]
    assert choices[0].message.content.startswith("Long live")


def test_a_tool_call_comes_back_as_a_call_and_its_result_is_read(client):
    chat = with_call("Rome", json.dumps)
    (call,) = ask(client, chat[:1], tools=TOOLS).choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Rome"})
    assert ask(client, chat[:3], tools=TOOLS).choices[0].message.content == chat[3]["content"]


def test_eval_scores_the_model_that_is_named(client, tuned, tmp_path):
    flags = {"data": tuned / "test.jsonl", "url": client.base_url, "output": tmp_path / "served.json"}
    assert "the model tuned" in command("eval", tuned / "run", served_model="tuned", **flags)
    assert answers_in(flags["output"]) == answers_in(tuned / "ours.json")
    if len(client.models.list().data) > 1:
        assert "--served_model" in command("eval", tuned / "run", expect=2, **flags)
        command("eval", tuned / "run", served_model="other", **flags)
        assert answers_in(flags["output"]) != answers_in(tuned / "ours.json")
