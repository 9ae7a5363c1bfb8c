"""Whole runs with the CPU's quicker products: in bf16, or on AVX2 in 16-bit integers."""

import numpy as np
import pytest
from programs import Omniq, weights
from pytest import approx
from safetensors.torch import load_file, save_file
from test_hard_runs import outliers


@pytest.fixture
def capable(omniq, tiny, tmp_path):
    done = omniq.run("eval", tiny, "--text", tiny / "tokens.npy", "--compute-type", "bf16")
    if "needs AVX-512 with bf16" in done.stderr:
        pytest.skip("this processor has no bf16 instructions")
    assert done.returncode == 0, done.stderr
    return omniq


def types(report):
    return report["compute_type"], report["search_type"]


@pytest.fixture
def on_avx2(build_dir, tiny):
    limited = Omniq(build_dir, environment={"OMNIQ_CPU_ISA": "avx2"})
    if "does not run that" in limited.run("eval", tiny, "--text", tiny / "tokens.npy").stderr:
        pytest.skip("this processor has no AVX2")
    return limited


@pytest.mark.parametrize("limit", [{"OMNIQ_CPU_ISA": "portable"}, {"DNNL_MAX_CPU_ISA": "AVX2"}], ids=["ours", "oneDNN"])
def test_without_the_instructions_auto_is_f32_and_bf16_is_refused(build_dir, tiny, tmp_path, limit):
    if "avx2" in Omniq(build_dir, environment=limit).calibrate(tiny, tmp_path / "x", "--dry-run")["device_description"]:
        pytest.skip("this processor has no AVX-512, and searches in integers")
    limited = Omniq(build_dir, environment=limit)
    assert types(limited.calibrate(tiny, tmp_path / "auto")) == ("f32", "f32")
    limited.calibrate(tiny, tmp_path / "f32", "--compute-type", "f32")
    assert weights(tmp_path / "auto") == weights(tmp_path / "f32")
    done = limited.run("eval", tiny, "--text", tiny / "tokens.npy", "--compute-type", "bf16")
    assert done.returncode == 2 and "needs AVX-512 with bf16" in done.stderr


def test_by_default_searches_are_in_bf16_and_scores_in_f32(capable, tiny, tmp_path):
    auto, f32, bf16 = (
        capable.calibrate(tiny, tmp_path / name, "--compute-type", name) for name in ("auto", "f32", "bf16")
    )
    assert [types(auto), types(f32), types(bf16)] == [("f32", "bf16"), ("f32", "f32"), ("bf16", "bf16")]
    assert weights(tmp_path / "auto") != weights(tmp_path / "f32")
    # RTN's model is scored after every search, and depends on none.
    assert auto["whole_model"]["rtn_kl"] == f32["whole_model"]["rtn_kl"] != bf16["whole_model"]["rtn_kl"]
    assert bf16["whole_model"]["rtn_kl"] == approx(f32["whole_model"]["rtn_kl"], rel=0.1)


def over_seeds(omniq, model, compute_type, seeds):
    """One flipped rounding moves so small a model's KL by 3 to 5%, as a new seed would. Each report gets the KL on far
    more text than a run holds out, and no text is sampled, so that all types learn from the same."""
    np.save(model / "tokens.npy", np.random.default_rng(0).integers(0, 96, (64, 24)))
    np.save(model / "unseen.npy", np.random.default_rng(1).integers(0, 96, (128, 24)))
    flags = [
        "--overwrite",
        "--compute-type",
        compute_type,
        "--sampled-tokens",
        0,
        "--rounding-steps",
        8,
        "--threads",
        1,
    ]
    output, scoring = model.with_name("out"), ["--reference", model, "--text", model / "unseen.npy"]
    return [
        omniq.calibrate(model, output, *flags, "--seed", seed) | {"kl": omniq.result("eval", output, *scoring)["kl"]}
        for seed in range(seeds)
    ]


def mean_kl(reports):
    return np.mean([report["kl"] for report in reports])


@pytest.mark.parametrize(("family", "seeds"), [((), 8), (("gpt2",), 20)], ids=["llama", "gpt2"])
def test_quality_is_that_of_f32_over_several_seeds(capable, tmp_path, family, seeds):
    model = capable.tiny_model(tmp_path / "model", *family)
    f32, auto, bf16 = (mean_kl(over_seeds(capable, model, name, seeds)) for name in ("f32", "auto", "bf16"))
    assert auto == approx(f32, rel=0.05) and bf16 == approx(f32, rel=0.05)


def test_on_avx2_searches_are_in_integers_and_as_good(on_avx2, tmp_path):
    model = on_avx2.tiny_model(tmp_path / "model")
    auto, f32 = (over_seeds(on_avx2, model, name, 8) for name in ("auto", "f32"))
    assert [types(auto[0]), types(f32[0])] == [("f32", "int16"), ("f32", "f32")]
    assert auto[0]["product_flops"]["search_type"] > f32[0]["product_flops"]["search_type"] == 0
    assert auto[0]["whole_model"]["rtn_kl"] == f32[0]["whole_model"]["rtn_kl"]
    assert auto[0]["blocks"][0]["rtn_loss"] == approx(f32[0]["blocks"][0]["rtn_loss"], rel=1e-3)
    assert mean_kl(auto) == approx(mean_kl(f32), rel=0.05)


def test_a_huge_channel_with_tiny_weights_costs_the_integers_nothing(on_avx2, tiny, tmp_path):
    tensors = load_file(tiny / "model.safetensors")
    outliers(2**14)(tensors)
    save_file(tensors, tiny / "model.safetensors")
    flags = ["--overwrite", "--wbits", 8, "--effort", "quick", "--compute-type"]
    auto, f32 = (
        sum(on_avx2.calibrate(tiny, tmp_path / "out", *flags, name, "--seed", seed)["eval"]["kl"] for seed in range(6))
        for name in ("auto", "f32")
    )
    assert auto < 1.3 * f32
