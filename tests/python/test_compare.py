"""The parts of bench/compare that need no peer."""

import json
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from compare import add_sampled_text
from pytest import approx
from reference_models import make_model
from rows import Row, Score, Setting, keep, kept_rows
from scoring import score
from summary import table
from texts import cut_windows, within_limit
from tokenizers import Tokenizer, models, pre_tokenizers
from train_tiny import orthogonalize
from transformers import PreTrainedTokenizerFast


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_scorer_agrees_with_omniq_eval_and_refuses_a_finer_grid(omniq, tmp_path, family):
    model, output = make_model(tmp_path / "model", family), tmp_path / "out"
    omniq.calibrate(model, output, "--format", "dense", "--wbits", 3, "--group-size", 16, "--effort", "quick")
    windows = torch.from_numpy(np.load(model / "tokens.npy"))
    texts = [windows[:5], windows[5:]]
    for text, theirs in zip(texts, map(asdict, score(output, str(model), texts, 3, 16)), strict=True):
        np.save(tmp_path / "text.npy", text.numpy())
        ours = omniq.result("eval", output, "--reference", model, "--text", tmp_path / "text.npy")
        assert theirs == approx({key: ours[key] for key in theirs}, rel=1e-3)
    for bits, group_size in [(2, 16), (3, 32)]:
        with pytest.raises(ValueError, match="too many"):
            score(output, str(model), texts, bits, group_size)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{% for m in messages %}<{{ m.role }}> {{ m.content }} {% endfor %}", "<user> hi <assistant> hello"),
        (None, "user: hi assistant: hello"),
    ],
)
def test_chats_go_through_the_models_template(tmp_path, template, words):
    model = make_model(tmp_path / "model", "llama", max_position_embeddings=40)
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words.split())}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template).save_pretrained(model)
    chat = {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]}
    (tmp_path / "chat.jsonl").write_text(f"{json.dumps(chat)}\n" * 3)
    assert cut_windows(str(model), tmp_path / "chat.jsonl", 2, 6, None).flatten().tolist() == [0, 1, 2, 3] * 3
    assert within_limit(str(model), 2048) == 40


def test_rows_are_kept_and_compared_only_with_peers_of_the_same_setting(tmp_path):
    def row(setting, tool, kl, seconds, processor="one"):
        scores = (Score(kl / 2, 4, 3), Score(3 * kl / 2, 9, 3))
        return Row(setting, tool, scores, seconds, 2 * seconds, 10**6, 0, "v", processor)

    four = Setting("m", "a.txt@1", ("b.txt@2", "c.jsonl@3"), 128, 128, 64, 256, 64, False, 2, seed=0, bits=4)
    rows = [
        row(replace(four, bits=3), "standard", 0.9, 10),
        row(four, "autoround", 0.5, 100),
        row(four, "gptq", 0.4, 50),
        row(four, "quick", 0.2, 20, "another"),
        row(four, "standard", 0.1, 30),
    ]
    for each in rows[::-1] + rows:
        keep(tmp_path, each)
    assert kept_rows(tmp_path) == rows
    lines = table(rows).splitlines()
    assert lines[2].startswith("| Bits | Seed | Tool | b | c | KL |")
    assert "| 4 | 0 | omniq standard | 0.0500 | 0.1500 | 0.1000 | 0.25 | 6.00 | 30 | 0.30 | 60 | 1 |" in lines
    assert "| 4 | 0 | omniq quick | 0.1000 | 0.3000 | 0.2000 | 0.50 | 6.00 | 20 |  | 40 | 1 |" in lines
    assert "| 3 | 0 | omniq standard | 0.4500 | 1.3500 | 0.9000 |  | 6.00 | 10 |  | 20 | 1 |" in lines


def test_a_peer_gets_as_much_sampled_text_as_omniq_does(omniq, build_dir, tmp_path):
    model = make_model(tmp_path / "model", "llama")
    given = np.load(model / "tokens.npy")
    plan = omniq.calibrate(model, tmp_path / "out", "--dry-run", "--effort", "standard", "--wbits", 3)
    setting = Setting("m", "a.txt@1", (), *given.shape, 1, 40, 64, False, 1, seed=0, bits=3)
    add_sampled_text(model / "tokens.npy", str(model), setting, build_dir)
    before, sampled = np.split(np.load(model / "tokens.npy"), [len(given)])
    assert np.array_equal(before, given) and sampled.size == plan["training"]["sampled_tokens"]
    assert len(np.unique(sampled)) > 30 and sampled.max() < 120


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_the_tiny_models_steps_keep_only_the_singular_vectors(shape):
    gradient = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(gradient, full_matrices=False)
    assert torch.allclose(orthogonalize(gradient), left @ right, atol=1e-3)
