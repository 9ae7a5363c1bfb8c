"""Checkpoints that llm-compressor and AutoRound write score in omniq-eval as they do in transformers."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pytest import approx
from reference_models import make_model

PYTHON = Path(__file__).parents[2] / ".venv-peers/bin/python"
SCORE = """
import sys, numpy, torch, transformers
ids = torch.from_numpy(numpy.load(sys.argv[2])).long()
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], device_map="cpu")
print("\\n", float(model(ids, labels=ids).loss.exp()))
"""


@pytest.mark.skipif(
    "not config.getoption('peers')", reason="the peers take gigabytes; scripts/test --peers installs them"
)
@pytest.mark.parametrize(
    ("tool", "layout"),
    [
        ("llm-compressor", "W4A16_ASYM"),
        ("llm-compressor", "W8A8"),
        ("auto-round", "auto_round"),
        ("auto-round", "auto_awq"),
    ],
)
def test_a_peers_checkpoint_is_read_back(omniq, tmp_path, tool, layout):
    model = make_model(tmp_path / "model", "llama", torch.float16, hidden_size=128, intermediate_size=128)
    writer = Path(__file__).with_name("write_with_peer.py")
    subprocess.run([PYTHON, writer, tool, layout, model, tmp_path / "out"], check=True, cwd=tmp_path)
    output, tokens = next((tmp_path / "out").rglob("config.json")).parent, model / "tokens.npy"
    # The peers' environment has no AWQ kernels.
    python = sys.executable if layout == "auto_awq" else PYTHON
    printed = subprocess.run(
        [python, "-c", SCORE, output, tokens], check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    assert omniq.result("eval", output, "--text", tokens)["perplexity"] == approx(float(printed.split()[-1]), rel=5e-3)
