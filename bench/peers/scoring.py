"""Cuts texts into windows and scores float32 models on them, with transformers alone."""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D


def cut_windows(model: str, text: Path, count: int, length: int, seed: int | None) -> torch.Tensor:
    """Windows that share no token: the first ones, or with a seed a random choice."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer(text.read_text(encoding="utf-8-sig"), add_special_tokens=False, verbose=False).input_ids
    available = len(ids) // length
    if available < count:
        raise SystemExit(f"{text} fills only {available} windows of {length} tokens, and {count} are needed")
    chosen = np.arange(count) if seed is None else np.random.default_rng(seed).permutation(available)[:count]
    return torch.tensor(ids[: available * length]).view(available, length)[torch.from_numpy(chosen)]


def check_quantized(model: Any, bits: int, group_size: int) -> None:
    """A tool that left a layer in float, or took other groups, would win unfairly."""
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear | Conv1D) and layer is not model.get_output_embeddings():
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            groups = weight.reshape(-1, group_size).sort().values
            levels = int((groups.diff() != 0).sum(1).max()) + 1
            if levels > 2**bits:
                raise ValueError(f"{name} has a group of {levels} different values, too many for {bits} bits")


@functools.lru_cache(maxsize=1)
def run_original(original: str, windows: tuple[tuple[int, ...], ...]) -> tuple[Any, list[torch.Tensor]]:
    """The head and its inputs, which serve every row of a setting. The logits themselves would fill gigabytes."""
    model = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    hidden = [model.base_model(torch.tensor([window]), use_cache=False).last_hidden_state[0] for window in windows]
    head = model.get_output_embeddings()
    if not torch.allclose(head(hidden[0]), model(torch.tensor(windows[:1])).logits[0], rtol=1e-4, atol=1e-4):
        raise SystemExit(f"{original} changes its logits after the head, which this scorer does not")
    return head, hidden


@torch.inference_mode()
def score(directory: Path, original: str, windows: torch.Tensor, bits: int, group_size: int) -> dict[str, float]:
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    check_quantized(model, bits, group_size)
    head, hidden = run_original(original, tuple(map(tuple, windows.tolist())))
    kl = surprise = reference_surprise = 0.0
    for window, original_hidden in zip(windows, hidden, strict=True):
        ours = model(window[None], use_cache=False).logits[0].log_softmax(-1)
        theirs = head(original_hidden).log_softmax(-1)
        kl += float((theirs.exp() * (theirs - ours)).sum(-1).mean()) / len(windows)
        surprise -= float(ours[:-1].gather(1, window[1:, None]).mean()) / len(windows)
        reference_surprise -= float(theirs[:-1].gather(1, window[1:, None]).mean()) / len(windows)
    if not math.isfinite(kl + surprise):
        raise ValueError(f"the predictions of {directory} are not finite")
    return {"kl": kl, "perplexity": math.exp(surprise), "reference_perplexity": math.exp(reference_surprise)}
