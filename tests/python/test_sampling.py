"""The text that a model samples for its own calibration, against transformers, and what the stages do with it."""

import json
import subprocess

import numpy as np
import pytest
import torch
from reference_models import DISTINCT, LAYOUTS, load, log_probabilities, make_model
from safetensors import safe_open

USUAL_LAYOUTS = ["llama", "gpt2", *DISTINCT]
BRIEF = ["--epochs", 0, "--rounding-steps", 0, "--fisher-tokens", 0]


def test_each_token_is_the_one_that_its_random_number_picks_in_transformers(build_dir, tmp_path, any_layout):
    """The keys and values are cached in bf16, which moves the edges of a token's share a little."""
    family, settings = LAYOUTS.get(any_layout, (any_layout, {}))
    directory = make_model(tmp_path / "model", family, **settings)
    dump = torch.tensor(json.loads(subprocess.check_output([build_dir / "tests/calibrate/dump-samples", directory])))
    ids, uniforms = dump[:, 0].long().view(5, 20), dump[:, 1].view(5, 20)
    assert torch.equal(ids[:, :3], 7 * torch.arange(5)[:, None] + torch.arange(3))
    shares = log_probabilities(load(directory), ids)[:, 2:-1].exp()
    high, own = (each.gather(2, ids[:, 3:, None])[..., 0] for each in (shares.cumsum(2), shares))
    miss = torch.maximum(uniforms[:, 3:] - high, high - own - uniforms[:, 3:])
    assert (miss < 0).double().mean() > 0.9 and miss.quantile(0.97) < 0.003  # a router's near tie may cost a token


def sampled(report):
    return report["training"]["sampled_tokens"]


def some_codes(mlx_output):
    return safe_open(mlx_output / "model.safetensors", "np").get_tensor("model.layers.0.mlp.up_proj.weight")


def kl_on(omniq, model, output, text):
    return omniq.result("eval", output, "--reference", model, "--text", text)["kl"]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_sampled_text_makes_up_for_a_narrow_one(omniq, tmp_path, family):
    model = make_model(tmp_path / "model", family)
    random = np.random.default_rng(0)
    np.save(model / "tokens.npy", random.integers(3, 9, (32, 40)))
    np.save(model / "broad.npy", random.integers(0, 120, (64, 40)))
    kl = {}
    for tokens in (0, 1200):
        flags = [*BRIEF, "--wbits", 3, "--polish-steps", 0, "--sampled-tokens", tokens]
        report = omniq.calibrate(model, tmp_path / str(tokens), *flags)
        assert sampled(report) == tokens and report["calibration"]["nsamples"] == 32
        kl[tokens] = kl_on(omniq, model, tmp_path / str(tokens), model / "broad.npy")
    assert kl[1200] < 0.85 * kl[0]


def test_the_held_out_windows_stay_the_given_ones(omniq, tiny, tmp_path):
    without, more = (omniq.calibrate(tiny, tmp_path / str(n), *BRIEF, "--sampled-tokens", n) for n in (0, 100))
    assert sampled(more) == 120 and more["whole_model"]["rtn_kl"] == pytest.approx(without["whole_model"]["rtn_kl"])
    assert more["eval"]["reference_perplexity"] == pytest.approx(without["eval"]["reference_perplexity"])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], (28, 0, 8)),
        (["--polish-steps", 2000], (28, 0, 2000)),
        (["--effort", "quick"], (0, 0, 8)),
        (["--effort", "quick", "--fresh-tokens", 4801], (0, 21 * 6, 28)),
        (["--effort", "thorough"], (28, 20 * 7, 27)),
        (["--effort", "thorough", "--polish-steps", 2000], (28, 1500 * 7, 2000)),
        (["--effort", "thorough", "--sampled-tokens", 40000], (1000, 20 * 7, 27)),
        (["--effort", "thorough", "--sampled-tokens", 0], (0, 0, 4)),
        (["--effort", "thorough", "--fresh-tokens", 0], (28, 0, 4)),
        (["--effort", "thorough", "--wbits", 8], (28, 0, 0)),
        (["--method", "omniquant"], (0, 0, 0)),
    ],
)
def test_sampled_windows_fresh_windows_and_steps_for_seven_given_windows(omniq, tmp_path, flags, expected):
    model = make_model(tmp_path / "model", "llama")
    bits = [] if "--wbits" in flags else ["--wbits", 3]
    plan = omniq.calibrate(model, tmp_path / "out", "--dry-run", *bits, *flags)["training"]
    assert (plan["sampled_tokens"] / 40, plan["fresh_tokens"] / 40, plan["polish_steps"]) == expected


def test_the_printed_plan_shows_the_sampled_text(omniq, tiny):
    flags = ["--calib", tiny / "tokens.npy", "--dry-run", "--batch-size", 1]
    flags += ["--sampled-tokens", 48, "--fresh-tokens", 72]
    assert "48 tokens for the blocks, and 72 fresh ones" in omniq.run("calibrate", tiny, *flags).stdout


@pytest.mark.parametrize(("steps", "cause"), [(0, "no effect with --polish-steps 0"), (19, "fills 20 steps")])
def test_fresh_text_that_polishing_would_not_reach_is_refused(omniq, tmp_path, steps, cause):
    model = make_model(tmp_path / "model", "llama")
    flags = ["--calib", model / "tokens.npy", "--dry-run", "--fresh-tokens", 4800, "--polish-steps", steps]
    done = omniq.run("calibrate", model, *flags)
    assert done.returncode == 2 and cause in done.stderr


def test_a_gpu_samples_by_default_only_if_it_holds_the_model(card, build_dir, tmp_path):
    model = tmp_path / "model"
    subprocess.run([build_dir / "bench/make-shaped-model", model, "tiny", "100", "4"], check=True)
    roomy, cramped = (
        card(capability=80, memory_mib=memory).calibrate(model, tmp_path / "out", "--dry-run", "--nsamples", 4)
        for memory in (80, 12)
    )
    assert sampled(roomy) > sampled(cramped) == 0
    assert [any("no text is sampled" in note for note in run["notes"]) for run in (roomy, cramped)] == [False, True]


def test_a_gpus_sampled_text_serves_as_well(omniq, card, tmp_path):
    model = make_model(tmp_path / "model", "llama", num_hidden_layers=1)
    random = np.random.default_rng(0)
    np.save(model / "tokens.npy", random.integers(3, 9, (8, 12)))
    np.save(model / "broad.npy", random.integers(0, 120, (64, 12)))
    flags = [*BRIEF, "--wbits", 3, "--polish-steps", 0, "--no-let", "--no-lwc", "--sampled-tokens", 480]
    omniq.calibrate(model, tmp_path / "cpu", *flags)
    stages = card().calibrate(model, tmp_path / "gpu", *flags)["stages"]
    on_cpu, on_gpu = (kl_on(omniq, model, tmp_path / name, model / "broad.npy") for name in ("cpu", "gpu"))
    assert on_gpu == pytest.approx(on_cpu, rel=0.25)
    [stage] = [each for each in stages if each["name"] == "sampling"]
    assert stage["device_waits"] < 2 * 12  # about one for each position


def test_polishing_moves_codes_on_fresh_text(omniq, tmp_path):
    """In MLX's grid the scales stay as they are, so any change of a matrix is one of its codes."""
    model = make_model(tmp_path / "model", "llama", num_hidden_layers=1)
    np.save(model / "tokens.npy", np.random.default_rng(0).integers(0, 120, (64, 40)))
    np.save(model / "unseen.npy", np.random.default_rng(1).integers(0, 120, (64, 40)))
    kl, matrices = [], []
    for steps, fresh in [(0, []), (20, []), (128, ["--fresh-tokens", 19200])]:
        flags = [*BRIEF, "--format", "mlx", "--wbits", 2, "--no-second-order", "--no-let", "--polish-steps", steps]
        omniq.calibrate(model, tmp_path / str(steps), *flags, "--sampled-tokens", 2400, *fresh)
        kl.append(kl_on(omniq, model, tmp_path / str(steps), model / "unseen.npy"))
        matrices.append(some_codes(tmp_path / str(steps)))
    assert np.array_equal(matrices[0], matrices[1]) and not np.array_equal(matrices[0], matrices[2])
    assert kl[2] < 0.9 * min(kl[:2])


def test_a_budget_is_measured_on_the_given_text_alone(omniq, tiny, tmp_path):
    flags = [*BRIEF, "--target-bits", 3.9, "--polish-steps", 0, "--sampled-tokens"]
    without, more = (omniq.calibrate(tiny, tmp_path / str(tokens), *flags, tokens) for tokens in (0, 3000))
    assert (tmp_path / "0/config.json").read_text() == (tmp_path / "3000/config.json").read_text()
    assert more["whole_model"]["rtn_kl"] == pytest.approx(without["whole_model"]["rtn_kl"], rel=1e-4)


def test_a_sweep_does_not_take_a_long_polishing_for_a_short_one(omniq, tiny, tmp_path):
    np.save(tiny / "tokens.npy", np.random.default_rng(0).integers(0, 96, (64, 24)))
    arguments = [tiny, "-o", tmp_path / "sweep", "--calib", tiny / "tokens.npy", "--wbits", 4, *BRIEF]
    arguments += ["--effort", "thorough"]
    assert omniq.run("sweep", *arguments).returncode == 0
    done = omniq.run("sweep", *arguments, "--polish-steps", 12)  # as many as there would be without fresh text
    assert done.returncode == 2 and "another --polish-steps (80, against 12 here)" in done.stderr
