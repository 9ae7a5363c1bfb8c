"""Trains a Llama of two million weights, and its tokenizer, on the given texts.

It quantizes in seconds, and has far more text for each weight than a real model, so it tests the presets at that end.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

VOCABULARY, LENGTH, BATCH = 512, 128, 16
ADAM_RATE, MUON_RATE = 5e-3, 1.5e-2
END = "<|endoftext|>"


def train_tokenizer(texts: list[str]) -> Any:
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, vocab_size=VOCABULARY, special_tokens=[END], show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, bos_token=END, eos_token=END)


def make_model() -> Any:
    shape = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 3}
    tokens = {"vocab_size": VOCABULARY, "max_position_embeddings": LENGTH, "bos_token_id": 0, "eos_token_id": 0}
    return LlamaForCausalLM(LlamaConfig.from_dict(shape | tokens))


def orthogonalize(matrix: torch.Tensor) -> torch.Tensor:
    """Sets the singular values to about 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    squares, vectors = torch.linalg.eigh(matrix @ matrix.T)
    result: torch.Tensor = vectors * (squares + 1e-4 * squares[-1] + 1e-30).rsqrt() @ vectors.T @ matrix
    return result


def train(model: Any, ids: torch.Tensor, steps: int) -> None:
    """The blocks' matrices take Muon's steps, which learn far more than Adam's in so short a run.

    PyTorch's own Muon computes in bf16, which many processors only emulate.
    """
    momenta = {weight: torch.zeros_like(weight) for weight in model.model.layers.parameters() if weight.ndim == 2}
    adam = torch.optim.Adam([weight for weight in model.parameters() if weight not in momenta], betas=(0.9, 0.95))
    for step in range(steps):
        windows = ids[torch.randint(len(ids) - LENGTH + 1, (BATCH, 1)) + torch.arange(LENGTH)]
        model.zero_grad()
        loss = model(windows, labels=windows, use_cache=False).loss
        loss.backward()
        share = min((step + 1) / 20, 1 - step / steps)
        adam.param_groups[0]["lr"] = ADAM_RATE * share
        adam.step()
        for weight, momentum in momenta.items():
            weight.data -= MUON_RATE * share * orthogonalize(momentum.lerp_(weight.grad, 0.1))
        if step % 50 == 49:
            print(f"step {step + 1}: loss {loss.item():.3f}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path, help="none that the model will be scored on")
    parser.add_argument("--output", type=Path, required=True, help="a new directory")
    parser.add_argument("--steps", type=int, default=800)
    args = parser.parse_args()
    if args.output.exists():
        parser.error(f"{args.output} exists")
    torch.manual_seed(0)
    texts = [path.read_text(encoding="utf-8-sig") for path in args.texts]
    tokenizer = train_tokenizer(texts)
    ids = torch.cat([torch.tensor(encoded, dtype=torch.long) for encoded in tokenizer(texts).input_ids])
    if len(ids) < LENGTH:
        parser.error(f"the texts have {len(ids)} tokens, and a window needs {LENGTH}")
    model = make_model()
    train(model, ids, args.steps)
    model.save_pretrained(args.output)
    tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
