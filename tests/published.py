"""Writes a model in each published format, beside a twin that holds the decoded weights. Where a library has the
format, it does both."""

import json
import shutil

import compressed_tensors.compressors as compressors
import torch
from bitsandbytes.functional import quantize_4bit
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, dequantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests import reference


def _compress(compressor, scheme, weight):
    groups, state = weight.unflatten(1, (-1, scheme.weights.group_size)), {"weight": weight}
    if scheme.weights.group_size == 16:
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scales = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, state.get("weight_global_scale"))
    return compressor.compress(state | dict(zip(("weight_scale", "weight_zero_point"), scales, strict=True)), scheme)


def int4(weight, symmetric=True):
    arguments = QuantizationArgs(num_bits=4, group_size=32, symmetric=symmetric, strategy="group")
    scheme, compressor = QuantizationScheme(targets=[], weights=arguments), compressors.PackedQuantizationCompressor
    parts = _compress(compressor, scheme, weight)
    return parts, compressor.decompress(parts, scheme)["weight"]


def int4_asymmetric(weight):
    return int4(weight, symmetric=False)


def int4_reordered(weight):
    parts, decoded = int4(weight)
    columns = torch.arange(weight.shape[1])
    scales = parts["weight_scale"]
    return parts | {"weight_g_idx": (columns % scales.shape[1]).int()}, (
        (decoded / scales[:, columns // 32]).round() * scales[:, columns % scales.shape[1]]
    )


def nvfp4(weight):
    scheme = preset_name_to_scheme("NVFP4A16", [])
    parts = _compress(compressors.NVFP4PackedCompressor, scheme, weight)
    # Its `decompress` does the same in bf16.
    values = unpack_fp4_from_uint8(parts["weight_packed"], *weight.shape, dtype=torch.float32)
    scales = {"scale": parts["weight_scale"].float(), "global_scale": parts["weight_global_scale"]}
    return parts | {"input_global_scale": torch.ones(1)}, dequantize(values, args=scheme.weights, **scales)


def nvfp4_modelopt(weight):
    theirs, _ = nvfp4(weight)
    parts = {"weight": theirs["weight_packed"], "weight_scale": theirs["weight_scale"], "input_scale": torch.ones(())}
    parts["weight_scale_2"] = 1 / theirs["weight_global_scale"][0]
    values = unpack_fp4_from_uint8(parts["weight"], *weight.shape, dtype=torch.float32)
    return parts, values * (parts["weight_scale"].float() * parts["weight_scale_2"]).repeat_interleave(16, 1)


def mxfp4(weight):
    scheme = preset_name_to_scheme("MXFP4A16", [])
    parts = _compress(compressors.MXFP4PackedCompressor, scheme, weight)
    return parts, compressors.MXFP4PackedCompressor.decompress(parts, scheme)["weight"].float()


def deepseek_v4_fp4(weight):
    parts, decoded = mxfp4(weight)
    scales = parts["weight_scale"].view(torch.float8_e8m0fnu)
    return {"weight": parts["weight_packed"].view(torch.int8), "scale": scales}, decoded


def fp8_per_tensor(weight, name="weight_scale"):
    scale = weight.abs().max() / 448
    values = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": values, name: scale, "input_scale": torch.ones(())}, values.float() * scale


def fp8_transformers(weight):
    return fp8_per_tensor(weight, "weight_scale_inv")


def bnb(weight, quant_type="nf4", double_quant=True):
    codes, state = quantize_4bit(weight, blocksize=64, quant_type=quant_type, compress_statistics=double_quant)
    parts = {"weight": codes} | {f"weight.{key}": value.clone() for key, value in state.as_dict(packed=True).items()}
    return parts, reference.after_4_bits(weight, quant_type, double_quant)


def bnb_fp4(weight):
    return bnb(weight, "fp4", double_quant=False)


FORMATS = {
    int4: "compressed-tensors",
    int4_asymmetric: "compressed-tensors",
    int4_reordered: "compressed-tensors",
    nvfp4: "compressed-tensors",
    nvfp4_modelopt: "modelopt",
    mxfp4: "compressed-tensors",
    deepseek_v4_fp4: "fp8",
    fp8_per_tensor: "modelopt",
    fp8_transformers: "fp8",
    bnb: "bitsandbytes",
    bnb_fp4: "bitsandbytes",
}


def _write(source, folder, method, stored, decoded):
    config = json.loads((source / "config.json").read_text())
    for name, tensors in (("published", stored), ("twin", decoded)):
        shutil.copytree(source, folder / name)
        save_file(
            {key: x.contiguous() for key, x in tensors.items()}, folder / name / "model.safetensors", {"format": "pt"}
        )
    config.get("text_config", config)["quantization_config"] = {"quant_method": method}
    (folder / "published" / "config.json").write_text(json.dumps(config))
    return folder / "published", folder / "twin"


def publish(source, folder, method, format_of):
    """`format_of` gives each key's format, or None. Returns the published folder and its twin."""
    stored, decoded = {}, load_file(source / "model.safetensors")
    for key, tensor in decoded.items():
        if tensor.dim() == 2 and (write := format_of(key)):
            parts, decoded[key] = write(tensor)
            assert 0 < (decoded[key] - tensor).norm() / tensor.norm() < 0.5
            stored |= {key.removesuffix("weight") + name: part for name, part in parts.items()}
        else:
            stored[key] = tensor
    return _write(source, folder, method, stored, decoded)


def publish_gpt_oss(source, folder):
    decoded = load_file(source / "model.safetensors")
    stored = dict(decoded)
    for key in [key for key in decoded if key.endswith("_proj")]:
        parts = [mxfp4(matrix.T.contiguous())[0] for matrix in stored.pop(key)]
        blocks = stored[f"{key}_blocks"] = torch.stack([part["weight_packed"] for part in parts]).unflatten(2, (-1, 16))
        scales = stored[f"{key}_scales"] = torch.stack([part["weight_scale"] for part in parts])
        decoded[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return _write(source, folder, "mxfp4", stored, decoded)
