"""How much text a run takes by default, and in windows of what length."""

import zlib
from pathlib import Path

import numpy as np
import pytest
from reference_models import make_model
from tokenizers import Tokenizer, models, pre_tokenizers

DATA = Path(__file__).resolve().parents[2] / "calib_data"
SHORT = [DATA / f"text/{name}.txt" for name in ("reference", "prose", "dialogue", "code", "numbers", "languages")]


@pytest.fixture
def make(tmp_path):
    """Each byte is a token."""

    def model(family="llama", **settings):
        sizes = {"vocab_size": 256, "num_hidden_layers": 1, "max_position_embeddings": 4096}
        directory = make_model(tmp_path / "model", family, **sizes | settings)
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.save(str(directory / "tokenizer.json"))
        return directory

    return model


def plan(omniq, model, *flags):
    return omniq.result("calibrate", model, "--dry-run", *flags)


def windows(report):
    return report["calibration"]["nsamples"], report["calibration"]["seqlen"]


def text_of(size, directory):
    path = directory / "own.txt"
    path.write_bytes(bytes(np.random.default_rng(0).integers(97, 123, size, np.uint8)))
    return path


def test_a_wide_layer_gets_more_windows(omniq, make):
    model = make(intermediate_size=12288)
    found = [windows(plan(omniq, model, "--effort", effort)) for effort in ("quick", "standard", "thorough")]
    assert found == [(2 * 12288 // 128, 128), (8 * 12288 // 256, 256), (12 * 12288 // 512, 512)]
    assert windows(plan(omniq, model, "--effort", "quick", "--seqlen", 64)) == (2 * 12288 // 64, 64)
    assert windows(plan(omniq, model, "--effort", "quick", "--seqlen", 256)) == (128, 256)
    assert windows(plan(omniq, model, "--effort", "quick", "--nsamples", 16)) == (16, 128)


def test_an_expert_counts_by_its_share_of_the_tokens_up_to_a_limit(omniq, make):
    model = make("qwen3_moe", num_experts=64, num_experts_per_tok=1, moe_intermediate_size=32, hidden_size=576)
    assert windows(plan(omniq, model, "--effort", "quick")) == (65536 // 128, 128)


def test_a_gpu_takes_long_windows(card, make, tmp_path):
    model = make()
    for flags, expected in [
        ([], (64, 2048)),
        (["--effort", "standard"], (64, 2048)),
        (["--effort", "quick"], (128, 128)),
        (["--seqlen", 512], (128, 512)),
        (["--nsamples", 128], (128, 2048)),
        (["--calib", model / "tokens.npy"], (8, 40)),
    ]:
        report = plan(card(), model, *flags)
        assert windows(report) == expected and not any("fills only" in note for note in report["notes"]), flags


@pytest.mark.parametrize(
    ("size", "flags", "expected"),
    [(70000, [], (64, 1024)), (70000, ["--nsamples", 128], (128, 512)), (3000, [], (5, 512))],
)
def test_a_gpus_windows_grow_only_as_far_as_the_text_fills_them(card, make, tmp_path, size, flags, expected):
    assert windows(plan(card(), make(), "--calib", text_of(size, tmp_path), *flags)) == expected


def test_a_gpus_windows_stay_within_the_models_positions(card, make):
    assert windows(plan(card(), make(max_position_embeddings=1500))) == (64, 1024)


def test_long_windows_do_not_multiply_the_sampled_text(card, make):
    model = make(intermediate_size=1024)
    short, long = (plan(card(), model, "--wbits", 3, "--seqlen", length) for length in (512, 2048))
    for each in (short["training"], long["training"]):
        assert (each["sampled_tokens"], each["fresh_tokens"]) == (65536, 384 * 512)


def test_a_model_with_more_weights_gets_less_text_for_the_same_widths(omniq, make):
    """The deeper has more than 100 weights for each of 96 × 512 fresh tokens, and its sampling is not cheap."""
    for layers, sampled, fresh in [(2, 65536, 96 * 512), (32, 12 * 1536, 0)]:
        model = make(intermediate_size=1536, num_hidden_layers=layers)
        assert plan(omniq, model)["training"]["sampled_tokens"] == sampled
        assert plan(omniq, model, "--effort", "thorough", "--polish-steps", 128)["training"]["fresh_tokens"] == fresh


def test_a_wide_layer_gets_a_limited_amount_of_sampled_text(card, make):
    assert plan(card(), make(intermediate_size=12288), "--wbits", 8)["training"]["sampled_tokens"] == 131072


def test_the_long_documents_join_only_where_the_short_passages_run_out(omniq, make):
    model = make()
    text = "".join(path.read_text() for path in SHORT)
    ids = Tokenizer.from_file(str(model / "tokenizer.json")).encode(text.rstrip("\n")).ids
    most = len(ids) // 2048
    enough, more = (plan(omniq, model, "--seqlen", 2048, "--nsamples", count) for count in (most, 4 * most))
    assert enough["calibration"]["crc32"] == zlib.crc32(np.array(ids, np.int32)) != more["calibration"]["crc32"]
    assert windows(more) == (4 * most, 2048)
    done = omniq.run("calibrate", model, "--dry-run", "--seqlen", 2048, "--nsamples", 10000)
    assert done.returncode == 2 and "too little text: the built-in text has" in done.stderr


def test_earlier_work_on_fewer_windows_is_refused_by_their_flag_and_kept_with_it(omniq, make, tmp_path):
    sweep = ["sweep", make(), "-o", tmp_path / "sweep", "--method", "rtn", "--seqlen", 32, "--nsamples"]
    assert omniq.run(*sweep, 4).returncode == 0
    done = omniq.run(*sweep, 10000)
    assert done.returncode == 2 and "another --nsamples (4, against 10000 here)" in done.stderr
    assert omniq.run(*sweep, 4).returncode == 0
