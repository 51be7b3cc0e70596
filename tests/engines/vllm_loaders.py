"""Loads an adapter or a draft with vLLM's own classes on the CPU, and saves the tensors that they hold afterwards.

python vllm_loaders.py adapter|eagle3|dspark MODEL FOLDER OUTPUT
"""

import sys
import tempfile

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.model_manager import LoRAModelManager
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model


def adapter(config, folder):
    manager = WorkerLoRAManager(config, torch.device("cpu"), {})
    if config.model_config.is_moe:  # the layers that apply expert adapters need a GPU, so the plain ones stay
        lora_config, config.lora_config = config.lora_config, None
        model, config.lora_config = initialize_model(config), lora_config
        LoRAModelManager._create_lora_modules = lambda manager: None
        LoRAModelManager.unsupported_lora_modules = LoRAModelManager.disabled_embedding_modules = frozenset()
    else:
        model = initialize_model(config)
    manager.create_lora_manager(model, config)
    loaded = manager._load_adapter(LoRARequest("tuned", 1, folder))
    updates = {name: lora.scaling * lora.lora_b @ lora.lora_a for name, lora in loaded.loras.items()}
    if not config.model_config.is_moe:
        assert manager._adapter_manager.add_adapter(loaded) and manager._adapter_manager.activate_adapter(1)
    return updates


def draft(config, folder):
    own = config.speculative_config.draft_model_config
    model = initialize_model(config, model_config=own)
    for weight in model.parameters():
        weight.data.fill_(torch.nan if weight.is_floating_point() else -1)  # to see what the loader leaves out
    get_model_loader(config.load_config).load_weights(model, own)
    return {name: weight.data for name, weight in model.named_parameters()}


def main(kind, model, folder, output):
    options = {"speculative_config": {"method": kind, "model": folder, "num_speculative_tokens": 3}}
    if kind == "adapter":
        options = {"enable_lora": True}
    config = EngineArgs(model, dtype="float32", enforce_eager=True, max_model_len=128, **options).create_engine_config()
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as scratch:
        init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
        initialize_model_parallel()
        torch.save((adapter if kind == "adapter" else draft)(config, folder), output)


if __name__ == "__main__":
    main(*sys.argv[1:])
