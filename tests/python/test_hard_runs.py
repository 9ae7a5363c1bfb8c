"""Too little memory, and numbers that cause trouble."""

import numpy as np
import pytest
import torch
from programs import weights
from reference_models import make_model
from safetensors.torch import load_file, save_file


def test_streams_spill_to_the_disk_and_change_no_byte(omniq, tmp_path):
    model = make_model(tmp_path / "model", "llama")
    np.save(model / "tokens.npy", np.random.default_rng(0).integers(0, 120, (320, 64)))
    flags = ["--effort", "quick", "--wbits", 3, "--aug-loss"]
    plan = omniq.calibrate(model, tmp_path / "out", *flags, "--dry-run")
    limit = ["--max-memory", plan["peak_memory_bytes"] - 10_000_000]
    tight = omniq.calibrate(model, tmp_path / "out", *flags, *limit, "--dry-run")
    assert (plan["streams"], tight["streams"]) == ("host", "disk") and tight["peak_memory_bytes"] < limit[1]
    omniq.calibrate(model, tmp_path / "roomy", *flags)
    omniq.calibrate(model, tmp_path / "tight", *flags, *limit)
    assert weights(tmp_path / "tight") == weights(tmp_path / "roomy")


def test_a_limit_that_cannot_be_kept_is_refused(omniq, tiny, tmp_path):
    done = omniq.run("calibrate", tiny, "-o", tmp_path / "out", "--calib", tiny / "tokens.npy", "--max-memory", "1MB")
    assert done.returncode == 2 and "raise --max-memory" in done.stderr


def outliers(factor):
    def damage(tensors):
        for name, tensor in tensors.items():
            if name.endswith("layernorm.weight"):
                tensor[[3, 40]] *= factor
            elif any(f"{reader}_proj" in name for reader in ("q", "k", "v", "gate", "up")):
                tensor[:, [3, 40]] /= factor

    return damage


def huge_activations(tensors):
    tensors["model.layers.0.mlp.down_proj.weight"][5] *= 1e6


def huge_gains(tensors):
    tensors["model.layers.1.input_layernorm.weight"][[3, 40]] *= 1e4


def dead_channels(tensors):
    tensors["model.layers.0.input_layernorm.weight"][:40] = 0
    tensors["model.layers.1.mlp.up_proj.weight"][:] = 0


def constant_groups(tensors):
    tensors["model.layers.0.self_attn.q_proj.weight"][:, :32] = 0.125
    tensors["model.layers.1.mlp.down_proj.weight"][::2] = 0
    tensors["model.layers.1.self_attn.o_proj.weight"][:] = -1e-12


@pytest.mark.parametrize("method", ["best", "omniquant"])
@pytest.mark.parametrize(
    ("damage", "flags", "note"),
    [
        (outliers(1e4), [], "outlier channels"),
        (outliers(1e8), ["--let", "--alpha", 1], "outlier channels"),
        (outliers(1e4), ["--abits", 4], "outlier channels"),
        (huge_activations, ["--let"], "outlier channels"),
        (huge_gains, ["--let"], "outlier channels"),
        (dead_channels, ["--let"], "dead channels"),
        (dead_channels, ["--let", "--alpha", 0.5, "--symmetric"], "dead channels"),
        (constant_groups, ["--format", "mlx", "--layer-bits", "embed_tokens=16", "lm_head=16"], "constant groups"),
        (constant_groups, ["--let", "--wbits", 2], "constant groups"),
        (None, ["--let", "--let-lr", 1000, "--batch-size", 1], "learning rate"),
        (None, ["--let", "--let-lr", 2, "--batch-size", 1], "learning rate"),
        (None, ["--lwc-lr", 1000], "learning rate"),
    ],
)
def test_trouble_ends_no_worse_than_rtn_and_with_a_note(omniq, tmp_path, method, damage, flags, note):
    model = make_model(tmp_path / "model", "llama", torch.bfloat16)
    if damage:
        tensors = load_file(model / "model.safetensors")
        damage(tensors)
        save_file(tensors, model / "model.safetensors")
    report = omniq.calibrate(model, tmp_path / "out", "--method", method, *flags)
    assert all(tensor.float().isfinite().all() for tensor in load_file(tmp_path / "out/model.safetensors").values())
    assert report["eval"]["kl"] <= 1.001 * report["whole_model"]["rtn_kl"] + 1e-7
    assert any(note in line for line in report["notes"]), report["notes"]


def test_a_sound_run_has_no_notes(omniq, tiny, tmp_path):
    assert omniq.calibrate(tiny, tmp_path / "out")["notes"] == []


def test_clipping_that_loses_does_not_take_let_with_it(omniq, tmp_path):
    """Plain rounding is exact in the MLP's second layer, and LET evens out the first one's columns."""
    model = make_model(tmp_path / "model", "gpt2", n_layer=1)
    tensors = load_file(model / "model.safetensors")
    second = tensors["transformer.h.0.mlp.c_proj.weight"]
    second.copy_((torch.randint(0, 4, second.shape) - 1) / 8)
    tensors["transformer.h.0.ln_2.weight"][::8] /= 30
    tensors["transformer.h.0.ln_2.bias"][::8] /= 30
    tensors["transformer.h.0.mlp.c_fc.weight"][::8] *= 30
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    flags = ["--format", "dense", "--wbits", 2, "--layer-bits", "c_fc=8", "--ignore", "attn", "--epochs", 0]
    flags += ["--rounding-steps", 0, "--polish-steps", 0]
    block = omniq.calibrate(model, tmp_path / "out", "--let", *flags)["blocks"][0]
    assert block["let"] and not block["lwc"] and block["loss"] < 0.5 * block["rtn_loss"]
