"""Flags that few runs use."""

import http.server
import json
import shutil
import threading

from tests.harness import command, refused, run
from tests.reference import assert_same_run, series_of
from tests.tiny import write_jsonl

OWN_CODE = """
import transformers

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnForCausalLM(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_with_trust_remote_code(model_of, pairs, tmp_path):
    folder = shutil.copytree(model_of(), tmp_path / "model")
    (folder / "own.py").write_text(OWN_CODE + f"\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": classes, "architectures": ["OwnForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    flags = {"max_steps": 2, "env": {"HF_MODULES_CACHE": str(tmp_path / "modules")}, **pairs}

    assert "--trust_remote_code" in refused("coder_sft", model=folder, output_dir=tmp_path / "no", **flags)
    assert not (tmp_path / "ran").exists()
    own = run("coder_sft", "--trust_remote_code", model=folder, output_dir=tmp_path / "own", **flags)
    assert (tmp_path / "ran").exists()
    assert_same_run(own, series_of(run("coder_sft", model=model_of(), output_dir=tmp_path / "plain", **flags)))


def test_torch_compile_changes_no_loss(model_of, pairs, tmp_path):
    flags = {"model": model_of(), "max_steps": 2, **pairs}
    words = ["--torch_compile", "--torch_compile_backend", "aot_eager"]
    compiled = run("coder_sft", *words, output_dir=tmp_path / "compiled", **flags)
    assert_same_run(compiled, series_of(run("coder_sft", output_dir=tmp_path / "plain", **flags)))


def test_eval_scores_the_answers_of_a_server(model_of, tmp_path):
    class Server(http.server.BaseHTTPRequestHandler):
        def answer(self, body):
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_GET(self):
            self.answer({"data": [{"id": "served"}]})

        def do_POST(self):
            asked.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.answer({"choices": [{"text": "Oslo", "finish_reason": "stop"}]})

    asked = []
    rows = [{"prompt": "Norway?", "response": "Oslo"}, {"prompt": "Peru?", "response": "Lima"}]
    flags = {"data": write_jsonl(tmp_path / "rows.jsonl", rows), "output": tmp_path / "scores.json"}
    with http.server.HTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command("eval", model_of(), url=f"http://127.0.0.1:{server.server_port}/v1", **flags)
        server.shutdown()
    assert json.loads(flags["output"].read_text())["exact_match"] == 0.5
    assert {body["model"] for body in asked} == {"served"}
    assert "<|im_start|>user\nPeru?<|im_end|>\n<|im_start|>assistant\n" in [body["prompt"] for body in asked]
