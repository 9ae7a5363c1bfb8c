"""The parts of bench/compare that need no peer."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from pytest import approx
from reference_models import make_model
from rows import Row, Setting, keep, kept_rows
from scoring import score
from summary import table


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_scorer_agrees_with_omniq_eval_and_refuses_a_finer_grid(omniq, tmp_path, family):
    model, output = make_model(tmp_path / "model", family), tmp_path / "out"
    omniq.calibrate(model, output, "--format", "dense", "--wbits", 3, "--group-size", 16, "--effort", "quick")
    windows = torch.from_numpy(np.load(model / "tokens.npy"))
    theirs = score(output, str(model), windows, 3, 16)
    ours = omniq.result("eval", output, "--reference", model, "--text", model / "tokens.npy")
    assert theirs == approx({key: ours[key] for key in theirs}, rel=1e-3)
    for bits, group_size in [(2, 16), (3, 32)]:
        with pytest.raises(ValueError, match="too many"):
            score(output, str(model), windows, bits, group_size)


def test_rows_are_kept_and_compared_only_with_peers_of_the_same_setting(tmp_path):
    four = Setting("m", "a.txt@1", "b.txt@2", 128, 128, 64, 256, 64, False, 2, seed=0, bits=4)
    rows = [
        Row(replace(four, bits=3), "standard", 0.9, 9, 5, 10, 20, 10**6, 0, "v"),
        Row(four, "autoround", 0.5, 7, 5, 100, 200, 10**6, 0, "v"),
        Row(four, "gptq", 0.4, 7, 5, 50, 100, 10**6, 0, "v"),
        Row(four, "standard", 0.1, 6, 5, 30, 60, 10**6, 0, "v"),
    ]
    for row in rows[::-1] + rows:
        keep(tmp_path, row)
    assert kept_rows(tmp_path) == rows
    lines = table(rows).splitlines()
    assert "| 4 | 0 | omniq standard | 0.1000 | 0.25 | 6.00 | 30 | 0.30 | 60 | 1 |" in lines
    assert "| 3 | 0 | omniq standard | 0.9000 |  | 9.00 | 10 |  | 20 | 1 |" in lines
