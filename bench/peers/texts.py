"""Windows of token ids, from plain text or from chats."""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoTokenizer


def render_chat(tokenizer: Any, messages: list[dict[str, str]]) -> str:
    """A base model has no template, and reads a chat as a transcript."""
    if tokenizer.chat_template:
        return str(tokenizer.apply_chat_template(messages, tokenize=False))
    return "".join(f"{message['role']}: {message['content']}\n\n" for message in messages)


@functools.cache
def read_ids(model: str, path: Path) -> list[int]:
    """Each line of a .jsonl file is a chat: an object with "messages"."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    with path.open(encoding="utf-8-sig") as file:
        if path.suffix == ".jsonl":
            text = "".join(render_chat(tokenizer, json.loads(line)["messages"]) for line in file if line.strip())
        else:
            text = file.read()
    return list(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)


def within_limit(model: str, length: int) -> int:
    return min(length, getattr(AutoConfig.from_pretrained(model), "max_position_embeddings", length))


def cut_windows(model: str, text: Path, count: int, length: int, seed: int | None) -> torch.Tensor:
    """Windows that share no token: the first ones, or with a seed a random choice."""
    ids = read_ids(model, text)
    available = len(ids) // length
    if available < count:
        raise SystemExit(f"{text} fills only {available} windows of {length} tokens, and {count} are needed")
    chosen = np.arange(count) if seed is None else np.random.default_rng(seed).permutation(available)[:count]
    return torch.tensor(ids[: available * length]).view(available, length)[torch.from_numpy(chosen)]
