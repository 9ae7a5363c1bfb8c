"""Pretrained models from the hub, calibrated briefly on the built-in text and loaded by transformers."""

import subprocess

import numpy as np
import pytest
import torch
from pytest import approx
from reference_models import load, scores
from transformers import AutoTokenizer

PLAIN = ["--method", "rtn", "--nsamples", 4, "--seqlen", 8]  # whose weights depend on no text

# Model-written, and not part of the built-in text.
UNSEEN_TEXT = """\
The lighthouse on the northern headland was built in 1872, after three ships were lost on the reef in a single winter. \
Its tower is thirty-one metres high and made of granite, which was cut on the mainland and carried across by barge. \
For the first forty years the lamp burned oil, and two keepers lived on the rock with their families, taking turns to \
wind the clockwork that turned the lens. Electricity arrived in 1954, and the last keeper left in 1988. Today the \
cottages are rented to visitors, who come in spring to watch the seabirds return to the cliffs. The path from the \
village takes about an hour, and is closed when the wind is strong.

To make a simple flatbread, mix two cups of flour with a teaspoon of salt, then add warm water a little at a time \
until the dough comes together. Knead it for five minutes, cover the bowl, and leave it to rest for half an hour. \
Divide the dough into eight pieces, roll each one thin, and cook it in a dry pan over a high heat until brown spots \
appear on both sides. Keep the finished breads under a cloth so that they stay soft.

A hash table stores each value in a slot that is chosen by applying a function to its key. When two keys land in the \
same slot, the table must either keep a list there or look for another free place. As long as the table is not too \
full, both methods find a key in constant time on average, which is why most programming languages include one.
"""


@pytest.mark.parametrize(
    ("name", "written_format", "dtype", "share_of_size"),
    [
        ("distilbert/distilgpt2", "compressed-tensors", torch.float32, 0.14),
        pytest.param(
            "HuggingFaceTB/SmolLM2-135M-Instruct", "compressed-tensors", torch.float32, 0.28, marks=pytest.mark.long
        ),
    ],
)
def test_calibrates_loads_and_generates(omniq, tmp_path, name, written_format, dtype, share_of_size):
    output, text, tokens = tmp_path / "out", tmp_path / "text.txt", tmp_path / "tokens.npy"
    report = omniq.result("calibrate", name, "-o", output, "--nsamples", 16, "--seqlen", 64)
    omniq.result("calibrate", name, "-o", tmp_path / "rtn", *PLAIN)
    assert report["format"] == written_format
    assert report["linear_bytes"] < share_of_size * report["original_linear_bytes"]
    assert all(block["loss"] <= block["rtn_loss"] for block in report["blocks"])

    tokenizer = AutoTokenizer.from_pretrained(output)
    text.write_text(UNSEEN_TEXT)
    np.save(tokens, np.array(tokenizer(UNSEEN_TEXT).input_ids[:288]).reshape(3, 96))
    scoring = ["--reference", name, "--text", text, "--seqlen", 96, "--windows", 3]
    ours, rtn = omniq.result("eval", output, *scoring), omniq.result("eval", tmp_path / "rtn", *scoring)
    assert ours["kl"] <= 0.85 * rtn["kl"]

    assert ours["reference_perplexity"] == approx(scores(load(name), tokens)["perplexity"], rel=1e-3)
    loaded = load(output, dtype)
    if dtype == torch.float16:  # most processors take minutes over such a head
        head = loaded.lm_head.weight.float()
        loaded.lm_head.forward = lambda hidden: hidden.float() @ head.T
    assert ours["perplexity"] == approx(scores(loaded, tokens)["perplexity"], rel=5e-3)
    prompt = tokenizer("Monday, Tuesday, Wednesday,", return_tensors="pt")
    assert "Thursday" in tokenizer.decode(loaded.generate(**prompt, max_new_tokens=3, do_sample=False)[0])


def test_llama_cpp_generates_from_a_gguf_with_its_own_tokenizer(omniq, llama_cpp, tmp_path):
    name, file, text = "distilbert/distilgpt2", tmp_path / "out.gguf", tmp_path / "text.txt"
    omniq.result("calibrate", name, "-o", file, "--gguf-type", "q4_k_m", *PLAIN)
    flags = ["-p", "Monday, Tuesday, Wednesday,", "-n", "3", "--temp", "0"]
    done = subprocess.run([llama_cpp / "bin/llama-completion", "-m", file, *flags], capture_output=True, text=True)
    assert "Thursday" in done.stdout
    text.write_text(UNSEEN_TEXT)
    assert omniq.result("eval", file, "--reference", name, "--text", text)["kl"] < 0.2
