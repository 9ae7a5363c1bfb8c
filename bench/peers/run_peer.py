"""Quantizes a model with one peer, at its own defaults, and saves the weights that it decodes to.

With a scheme that rounds activations too, it saves the peer's own compressed-tensors instead.

The last line of stdout is a JSON object with the peer's wall seconds, CPU seconds and peak memory. All leave out
the saving, and the times also Python's start and the imports.
"""

import argparse
import importlib
import json
import os
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

Quantized = tuple[Any, Callable[[], object]]  # the model, and what saves it as compressed-tensors


def is_packed(args: argparse.Namespace) -> bool:
    return bool(args.scheme) and not args.scheme.endswith("A16")


def run_autoround(model: Any, tokenizer: Any, windows: torch.Tensor, args: argparse.Namespace) -> Quantized:
    from auto_round import AutoRound
    from auto_round.data_type import nvfp

    # AutoRound leaves NVFP4 uncompiled. Compiled, its rounding gives the same bits, five times as fast on a CPU.
    nvfp.cast_to_fp4 = torch.compile(nvfp.cast_to_fp4)
    grid = {"bits": args.bits, "group_size": args.group_size, "sym": args.symmetric}
    if args.scheme:
        grid = {"scheme": args.scheme.removesuffix("A16")} | ({} if is_packed(args) else {"act_bits": 16})
    tuner = AutoRound(
        model,
        tokenizer,
        **grid,
        dataset=[window[None] for window in windows],
        nsamples=len(windows),
        seqlen=windows.shape[1],
        device_map=args.device,
        seed=args.seed,
    )
    model = tuner.quantize()[0]
    return model, lambda: tuner.save_quantized(str(args.output), format="llm_compressor")


def replace_conv1d(model: Any) -> None:
    """llm-compressor quantizes only Linear layers. GPT-2's Conv1D is one with its weight transposed."""
    for name in [name for name, module in model.named_modules() if isinstance(module, Conv1D)]:
        old = model.get_submodule(name)
        new = torch.nn.Linear(old.weight.shape[0], old.weight.shape[1])
        new.weight.data, new.bias.data = old.weight.data.T.contiguous(), old.bias.data
        model.set_submodule(name, new)


def run_llm_compressor(model: Any, tokenizer: Any, windows: torch.Tensor, args: argparse.Namespace) -> Quantized:
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import AWQModifier

    grid = {"num_bits": args.bits, "symmetric": args.symmetric, "strategy": "group", "group_size": args.group_size}
    scheme: Any = {"config_groups": {"all": {"targets": ["Linear"], "weights": grid}}, "ignore": ["lm_head"]}
    if args.scheme:
        scheme = {"targets": "Linear", "scheme": args.scheme, "ignore": ["lm_head"]}
    replace_conv1d(model)
    # AWQ pins its cache, which only speeds copies to a GPU, and fails where there is none.
    if args.device == "cpu":
        patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor).start()
    oneshot(
        model=model,
        processor=tokenizer,
        recipe=[GPTQModifier(**scheme)] if args.peer == "gptq" else [AWQModifier(), QuantizationModifier(**scheme)],
        dataset=Dataset.from_dict({"input_ids": windows.tolist(), "attention_mask": torch.ones_like(windows).tolist()}),
        num_calibration_samples=len(windows),
        max_seq_length=windows.shape[1],
    )
    return model, lambda: model.save_pretrained(args.output, save_compressed=True)


def decode(layer: Any) -> Any:
    """llm-compressor leaves a grid beside each weight, and rounds to it only when the layer runs."""
    from compressed_tensors.quantization import fake_quantize

    zero = getattr(layer, "weight_zero_point", None)
    grid, shared = layer.quantization_scheme.weights, getattr(layer, "weight_global_scale", None)
    return fake_quantize(layer.weight.float(), layer.weight_scale.float(), zero, grid, global_scale=shared)


def save_decoded(model: Any, source: str, output: Path) -> None:
    """A tensor that the peer only cast to 16 bits keeps its full precision, so that the cast costs it nothing."""
    result = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    for name, original in result.named_parameters():
        path, _, kind = name.rpartition(".")
        layer = model.get_submodule(path)
        theirs = getattr(layer, kind)
        if kind == "weight" and hasattr(layer, "weight_scale"):
            theirs = decode(layer).T if isinstance(result.get_submodule(path), Conv1D) else decode(layer)
        theirs = theirs.cpu()
        if not torch.equal(theirs, original.to(theirs.dtype)):
            original.data = theirs.detach().float().contiguous()
    result.save_pretrained(output)


def has_bf16() -> bool:
    """Without the instructions, a bf16 model would slow a peer down many times over."""
    return "bf16" in Path("/proc/cpuinfo").read_text()


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["autoround", "gptq", "awq"])
    parser.add_argument("model")
    parser.add_argument("--windows", type=Path, required=True, help="a .npy file of token ids")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--symmetric", action="store_true")
    parser.add_argument("--scheme", help="llm-compressor's name of an FP4 scheme, instead of the bits and groups")
    for flag, default in {"--bits": 4, "--group-size": 128, "--threads": 1, "--seed": 0}.items():
        parser.add_argument(flag, type=int, default=default)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(args.seed)
    importlib.import_module("auto_round" if args.peer == "autoround" else "llmcompressor")

    wall, cpu = time.perf_counter(), cpu_seconds()
    run = run_autoround if args.peer == "autoround" else run_llm_compressor
    on_gpu = args.device == "cuda"
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="auto" if on_gpu or has_bf16() else torch.float32)
    windows = torch.from_numpy(np.load(args.windows)).long()
    model, save_packed = run(model, AutoTokenizer.from_pretrained(args.model), windows, args)
    if on_gpu:
        torch.cuda.synchronize()
    cost = {"seconds": time.perf_counter() - wall, "cpu_seconds": cpu_seconds() - cpu}
    cost["peak_bytes"] = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if is_packed(args):
        save_packed()
    else:
        save_decoded(model, args.model, args.output)
    print("\n" + json.dumps(cost))


if __name__ == "__main__":
    main()
