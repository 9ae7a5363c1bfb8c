"""Compares omniq with its peers on FP4 schemes, on the same token ids, and prints a Markdown table.

Run it in the environment that bench/compare installs. transformers scores, in float32. An output that is already in
the work directory is only scored.
"""

import argparse
import itertools
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from compare import locate
from rows import LABELS, OURS, PEERS
from scoring import check_quantized, run_original, score_text
from texts import cut_windows
from transformers import AutoModelForCausalLM


def quantize(args: argparse.Namespace, tool: str, scheme: str, windows: Path, output: Path) -> None:
    if tool in PEERS:
        command = [sys.executable, Path(__file__).with_name("run_peer.py"), tool, args.model, "--windows", windows]
    else:
        command = [args.build / "tools/omniq-calibrate", args.model, "--calib", windows, *OURS[tool][1]]
    command += ["--scheme", scheme, "--device", "cpu", "--threads", args.threads, "--output", output]
    with output.with_suffix(".log").open("w") as log:
        subprocess.run([str(word) for word in command], check=True, stdout=log, stderr=log)


def load(output: Path) -> Any:
    """Decoding the weights this way keeps the rounding of activations. It gives bf16, which the cast widens."""
    model: Any = AutoModelForCausalLM.from_pretrained(output, dtype=torch.float32)
    if hasattr(model.config, "quantization_config"):
        model.hf_quantizer.compressor.decompress_model(model)
    return torch.nn.Module.float(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=locate, help="a model directory or hub name")
    parser.add_argument("--calib", type=Path, required=True, help="the text to calibrate on")
    parser.add_argument("--text", type=Path, required=True, help="another text, to score on")
    parser.add_argument("--schemes", nargs="+", default=["NVFP4A16", "MXFP4A16", "NVFP4"])
    parser.add_argument("--tools", nargs="+", choices=list(LABELS), default=["quick", "rtn", "gptq", "autoround"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--work", type=Path, required=True, help="a directory for this model, text and build alone")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    args.work.mkdir(parents=True, exist_ok=True)
    windows, held_out = args.work / "windows.npy", cut_windows(args.model, args.text, 16, 256, None)
    np.save(windows, cut_windows(args.model, args.calib, 128, 128, 0).numpy())
    head, hidden = run_original(args.model, tuple(map(tuple, held_out.tolist())), held_out.device)
    print("| Scheme | Tool | KL | Perplexity |\n|---|---|---:|---:|")
    for scheme, tool in itertools.product(args.schemes, args.tools):
        output = args.work / f"{tool}-{scheme}"
        if not output.exists():
            quantize(args, tool, scheme, windows, output)
        model = load(output)
        check_quantized(model, 4, 16 if scheme.startswith("NV") else 32)
        score = score_text(model, head, held_out, hidden)
        print(f"| {scheme} | {LABELS[tool]} | {score.kl:.4f} | {score.perplexity:.2f} |", flush=True)


if __name__ == "__main__":
    main()
