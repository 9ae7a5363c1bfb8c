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
    ("flags", "windows"),
    [
        ([], 7),
        (["--polish-steps", 2000], 7),
        (["--wbits", 8], 7),
        (["--effort", "quick"], 0),
        (["--effort", "thorough"], 28),
        (["--method", "omniquant"], 0),
    ],
)
def test_the_given_text_limits_what_a_preset_samples(omniq, tmp_path, flags, windows):
    model = make_model(tmp_path / "model", "llama")
    assert sampled(omniq.calibrate(model, tmp_path / "out", "--dry-run", *flags)) == windows * 40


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
    for steps in (0, 20, 128):
        flags = [*BRIEF, "--format", "mlx", "--wbits", 2, "--no-second-order", "--no-let", "--polish-steps", steps]
        report = omniq.calibrate(model, tmp_path / str(steps), *flags)
        assert sampled(report) == 40 * (60 if steps < 128 else 60 + 80 * 6)  # for the blocks, and in fresh batches
        kl.append(kl_on(omniq, model, tmp_path / str(steps), model / "unseen.npy"))
        matrices.append(some_codes(tmp_path / str(steps)))
    assert np.array_equal(matrices[0], matrices[1]) and not np.array_equal(matrices[0], matrices[2])
    assert kl[2] < 0.9 * min(kl[:2])


def test_a_few_fresh_windows_among_many_steps_are_left_to_the_blocks(omniq, tiny, tmp_path):
    flags = [*BRIEF, "--wbits", 3, "--polish-steps", 40, "--sampled-tokens", 600, "--format", "mlx"]
    flags += ["--no-second-order", "--no-let", "--no-lwc"]
    assert omniq.calibrate(tiny, tmp_path / "polished", *flags)["whole_model"]["kept"] == "polished"
    omniq.calibrate(tiny, tmp_path / "rtn", "--wbits", 3, "--method", "rtn", "--format", "mlx")
    assert np.array_equal(some_codes(tmp_path / "polished"), some_codes(tmp_path / "rtn"))


def test_a_budget_is_measured_on_the_given_text_alone(omniq, tiny, tmp_path):
    flags = [*BRIEF, "--target-bits", 3.9, "--polish-steps", 0, "--sampled-tokens"]
    without, more = (omniq.calibrate(tiny, tmp_path / str(tokens), *flags, tokens) for tokens in (0, 3000))
    assert (tmp_path / "0/config.json").read_text() == (tmp_path / "3000/config.json").read_text()
    assert more["whole_model"]["rtn_kl"] == pytest.approx(without["whole_model"]["rtn_kl"], rel=1e-4)


def test_a_sweep_does_not_take_a_polished_point_for_an_unpolished_one(omniq, tiny, tmp_path):
    np.save(tiny / "tokens.npy", np.random.default_rng(0).integers(0, 96, (64, 24)))
    arguments = [tiny, "-o", tmp_path / "sweep", "--calib", tiny / "tokens.npy", "--wbits", 4, *BRIEF]
    assert omniq.run("sweep", *arguments).returncode == 0
    done = omniq.run("sweep", *arguments, "--polish-steps", 0)
    assert done.returncode == 2 and "another --polish-steps (64, against 0 here)" in done.stderr
