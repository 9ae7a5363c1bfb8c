"""Windows that would give a misleading score are refused: padded ones, and those beyond the model's positions."""

import json

import numpy as np
import pytest
from reference_models import edit_config
from tokenizers import Tokenizer, models

EOS, PAD, UNDECLARED, TOKENIZERS_PAD, SPACE, DASH = 90, 91, 92, 2, 1, 5


@pytest.fixture
def model(tiny):
    edit_config(tiny, pad_token_id=PAD, max_position_embeddings=32)
    (tiny / "generation_config.json").write_text(json.dumps({"eos_token_id": [89, EOS]}))
    tokenizer = Tokenizer(models.BPE({"a": 0, " ": 1}, []))
    tokenizer.add_special_tokens(["<pad>"])
    tokenizer.save(str(tiny / "tokenizer.json"))
    (tiny / "text.txt").write_text("a " * 600)
    return tiny


def windows(path, *runs):
    """Each run is an id and the cells that it fills."""
    ids = np.random.default_rng(0).integers(1, 89, (16, 32))
    for token, cells in runs:
        ids[cells] = token
    np.save(path / "ids.npy", ids)
    return path / "ids.npy"


def refusal(omniq, *arguments):
    done = omniq.run(*arguments)
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    return done.stderr


def each_command(model, path, tmp_path):
    sweep = ["sweep", model, "-o", tmp_path / "sweep", "--dry-run"]
    return [
        ["calibrate", model, "--dry-run", "--calib", path],
        ["eval", model, "--text", path],
        [*sweep, "--calib", path],
        [*sweep, "--calib", model / "tokens.npy", "--text", path],
    ]


@pytest.mark.parametrize(
    "runs",
    [
        [(PAD, np.s_[:, 4:])],
        [(PAD, np.s_[:, :20])],
        [(PAD, np.s_[:, 30:])],
        [(PAD, np.s_[:])],
        [(PAD, np.s_[3, 1:12])],
        [(EOS, np.s_[:, 9]), (EOS, np.s_[15, 27:])],
        [(0, np.s_[:, 9]), (0, np.s_[2, 24:])],
        [(UNDECLARED, np.s_[:4, 26:])],
        [(TOKENIZERS_PAD, np.s_[:, 9]), (TOKENIZERS_PAD, np.s_[15, 27:])],
        [(SPACE, np.s_[:, 12:])],
        [(-100, np.s_[:, 20:])],
    ],
    ids=[
        "right",
        "left",
        "short",
        "all",
        "after a BOS",
        "EOS in the last row",
        "zeros",
        "undeclared",
        "the tokenizer's",
        "spaces",
        "labels",
    ],
)
def test_padding_is_refused(omniq, model, tmp_path, runs):
    for command in each_command(model, windows(tmp_path, *runs), tmp_path):
        message = refusal(omniq, *command)
        assert "padding" in message and "ids.npy has" in message and f"the id {runs[0][0]} " in message


@pytest.mark.parametrize(
    "runs",
    [
        [(EOS, np.s_[:, 31]), (EOS, np.s_[:, 0]), (EOS, np.s_[3, 9:12])],
        [(UNDECLARED, np.s_[:, :2])],
        [(0, np.s_[:, :2])],
        [(DASH, np.s_[::2, 8:20]), (DASH, np.s_[1, 20:]), (DASH, np.s_[3, :12])],
        [(SPACE, np.s_[:4, 12:])],
        [(UNDECLARED, np.s_[2, 25:]), (UNDECLARED, np.s_[3, :7])],
    ],
    ids=[
        "packed documents",
        "two BOS",
        "two BOS of id 0",
        "ruled lines",
        "indented code",
        "one line across two windows",
    ],
)
def test_runs_in_real_text_are_not_padding(omniq, model, tmp_path, runs):
    assert omniq.result("eval", model, "--text", windows(tmp_path, *runs))["tokens"] == 16 * 31


def test_padding_that_text_spells_out_is_refused(omniq, model, tmp_path):
    path = tmp_path / "decoded.txt"
    path.write_text("a" * 99 + "<pad>" * 20)
    assert "<pad> stands 20 times in a row" in refusal(omniq, "eval", model, "--text", path)


TRAINED = {"original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("scaling", "limit"),
    [
        (None, 32),
        ({"rope_type": "linear", "factor": 2.0}, 64),
        ({"rope_type": "dynamic", "factor": 1.5}, 48),
        ({"rope_type": "yarn", "factor": 4.0}, 128),
        ({"rope_type": "yarn", "factor": 4.0} | TRAINED, 64),
        ({"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | TRAINED, 32),
        ({"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4} | TRAINED, 32),
    ],
)
def test_seqlen_ends_at_the_models_positions(omniq, model, scaling, limit):
    edit_config(model, rope_scaling=scaling)
    for command in ["eval", model, "--text"], ["calibrate", model, "--dry-run", "--calib"]:
        assert omniq.run(*command, model / "text.txt", "--seqlen", limit).returncode == 0
        message = refusal(omniq, *command, model / "text.txt", "--seqlen", limit + 1)
        assert f"the model's {limit} positions; use --seqlen {limit} or less" in message
    assert omniq.result("eval", model, "--text", model / "text.txt")["seqlen"] == 32


def test_rows_end_at_the_models_positions(omniq, model, tmp_path):
    np.save(tmp_path / "long.npy", np.random.default_rng(0).integers(0, 89, (4, 33)))
    for command in each_command(model, tmp_path / "long.npy", tmp_path):
        assert "33 tokens, more than the model's 32 positions" in refusal(omniq, *command)


def test_the_references_positions_count_too(omniq, model, tmp_path):
    reference = omniq.tiny_model(tmp_path / "reference")
    edit_config(reference, max_position_embeddings=20)
    command = ["eval", model, "--reference", reference, "--text", model / "text.txt"]
    assert omniq.result(*command)["seqlen"] == 20
    assert "the reference's 20 positions" in refusal(omniq, *command, "--seqlen", 21)
