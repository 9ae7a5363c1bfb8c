"""Scores models in float32 on windows of a text, with transformers alone, as bench/compare does."""

import argparse
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from rows import Score
from texts import cut_windows
from transformers import AutoConfig, AutoModelForCausalLM, CompressedTensorsConfig
from transformers.pytorch_utils import Conv1D


def check_quantized(model: Any, bits: int, group_size: int) -> None:
    """A tool that left a layer in float, or took other groups, would win unfairly."""
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear | Conv1D) and layer is not model.get_output_embeddings():
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            groups = weight.reshape(-1, group_size).sort().values
            levels = int((groups.diff() != 0).sum(1).max()) + 1
            if levels > 2**bits:
                raise ValueError(f"{name} has a group of {levels} different values, too many for {bits} bits")


def load(directory: Path | str, device: Any) -> Any:
    is_packed = hasattr(AutoConfig.from_pretrained(directory), "quantization_config")
    decoded: dict[str, Any] = {"quantization_config": CompressedTensorsConfig(dequantize=True)} if is_packed else {}
    model: Any = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32, **decoded)
    return model.to(device)


@functools.lru_cache(maxsize=1)
def run_original(original: str, windows: tuple[tuple[int, ...], ...], device: Any) -> tuple[Any, torch.Tensor]:
    """The head and its inputs, which serve every row of a setting. The logits themselves would fill gigabytes."""
    model, ids = load(original, device), torch.tensor(windows, device=device)
    hidden = torch.cat([model.base_model(window[None], use_cache=False).last_hidden_state for window in ids])
    head = model.get_output_embeddings()
    if not torch.allclose(head(hidden[0]), model(ids[:1]).logits[0], rtol=1e-4, atol=1e-4):
        raise SystemExit(f"{original} changes its logits after the head, which this scorer does not")
    return head, hidden


@torch.inference_mode()
def score(directory: Path, original: str, texts: Sequence[torch.Tensor], bits: int, group_size: int) -> list[Score]:
    """Each text is [windows, length], and all have one length."""
    windows = torch.cat(list(texts))
    head, hidden = run_original(original, tuple(map(tuple, windows.tolist())), windows.device)
    model = load(directory, windows.device)
    check_quantized(model, bits, group_size)
    of_texts = torch.split(hidden, [len(text) for text in texts])
    return [score_text(model, head, *pair) for pair in zip(texts, of_texts, strict=True)]


def score_text(model: Any, head: Any, windows: torch.Tensor, hidden: torch.Tensor) -> Score:
    kl = surprise = reference_surprise = 0.0
    for window, original_hidden in zip(windows, hidden, strict=True):
        ours = model(window[None], use_cache=False).logits[0].log_softmax(-1)
        theirs = head(original_hidden).log_softmax(-1)
        kl += float((theirs.exp() * (theirs - ours)).sum(-1).mean()) / len(windows)
        surprise -= float(ours[:-1].gather(1, window[1:, None]).mean()) / len(windows)
        reference_surprise -= float(theirs[:-1].gather(1, window[1:, None]).mean()) / len(windows)
    if not math.isfinite(kl + surprise):
        raise ValueError("the predictions are not finite")
    return Score(kl, math.exp(surprise), math.exp(reference_surprise))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original", help="a model directory or hub name")
    parser.add_argument("outputs", nargs="+", type=Path, help="dense, or in compressed-tensors")
    parser.add_argument("--text", type=Path, required=True)
    for flag, default in {"--bits": 4, "--group-size": 128, "--score-windows": 64, "--score-seqlen": 256}.items():
        parser.add_argument(flag, type=int, default=default)
    args = parser.parse_args()
    windows = cut_windows(args.original, args.text, args.score_windows, args.score_seqlen, None)
    for output in args.outputs:
        print(output, score(output, args.original, [windows], args.bits, args.group_size)[0], flush=True)


if __name__ == "__main__":
    main()
