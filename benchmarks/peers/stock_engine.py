"""A stock model with stock peft and full logits. `--setting` is the engine: deepspeed or fabric."""

from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks.peers import DEVICE, PROJECTIONS, read_flags, report_trained, train_row_by_row
from common import ranks


def deepspeed_step(model: Any, optimizer: Any, dtype: torch.dtype) -> Any:
    import deepspeed

    ranks.connect(even_alone=True)
    config = {"train_batch_size": 1, "gradient_clipping": 1.0, "bf16": {"enabled": dtype == torch.bfloat16}}
    config["zero_optimization"] = {"stage": int(dtype == torch.bfloat16)}  # stage 0 keeps no fp32 masters
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step(ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        loss = engine(input_ids=ids, labels=labels, use_cache=False).loss
        engine.backward(loss)
        engine.step()
        return loss

    return step


def fabric_step(model: Any, optimizer: Any, dtype: torch.dtype) -> Any:
    from lightning.fabric import Fabric

    precision: Any = "bf16-mixed" if dtype == torch.bfloat16 else "32-true"
    fabric = Fabric(accelerator=DEVICE.type, devices=1, precision=precision)
    model, optimizer = fabric.setup(model, optimizer)

    def step(ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        loss = model(input_ids=ids, labels=labels, use_cache=False).loss
        fabric.backward(loss)
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def main() -> None:
    flags, rows = read_flags()
    model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=flags.dtype, device_map=DEVICE)
    if flags.gradient_checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    model = get_peft_model(model, LoraConfig(r=flags.lora_r, lora_alpha=16, target_modules=PROJECTIONS)).train()
    report_trained(flags.output_dir, model.parameters())
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-4, fused=True)
    make_step = {"deepspeed": deepspeed_step, "fabric": fabric_step}[flags.setting]
    train_row_by_row(flags.output_dir, rows, make_step(model, optimizer, flags.dtype))


if __name__ == "__main__":
    main()
