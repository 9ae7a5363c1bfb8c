"""Error feedback makes up for the whole drift of a window's first token, as transformers shows it."""

import numpy as np
import pytest
import torch
from reference_models import load, make_model
from safetensors.torch import load_file, save_file

FEEDBACK_ALONE = ["--no-let", "--epochs", 0, "--rounding-steps", 0, "--polish-steps", 0, "--sampled-tokens", 0]


def output_of(model, layer, ids):
    outputs = []
    with layer.register_forward_hook(lambda _, inputs, output: outputs.append(output)), torch.no_grad():
        model(ids)
    return outputs[0]


@pytest.mark.parametrize(
    ("coarse", "fine", "bias", "compute_type"),
    [
        ("v_proj", "self_attn.o_proj", False, None),
        ("v_proj", "self_attn.o_proj", True, None),
        ("o_proj", "mlp.up_proj", False, None),
        ("up_proj", "mlp.down_proj", False, None),
        ("up_proj", "mlp.down_proj", False, "f16"),
    ],
)
def test_a_layer_undoes_the_error_that_reaches_a_sink(omniq, card, tmp_path, coarse, fine, bias, compute_type):
    """The text is so scarce that the solver trusts less than half of a drift. There are more sinks than are added at
    once."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4}
    model = make_model(tmp_path / "model", "llama", num_hidden_layers=1, head_dim=64, attention_bias=bias, **sizes)
    tensors = load_file(model / "model.safetensors")
    if coarse == "up_proj":  # through attention, every token would resemble the sink
        tensors["model.layers.0.self_attn.o_proj.weight"] *= 1e-3
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    windows = np.random.default_rng(0).integers(1, 120, (200, 3))
    windows[:, 0] = 0
    np.save(model / "tokens.npy", windows)
    program, flags = (card(), ["--compute-type", compute_type]) if compute_type else (omniq, [])
    flags += ["--format", "dense", "--wbits", 8, "--layer-bits", f"{coarse}=2", "--fisher-tokens", 0]
    program.calibrate(model, tmp_path / "out", *flags, *FEEDBACK_ALONE)

    original, quantized, sink = load(model), load(tmp_path / "out"), torch.tensor([[0]])
    theirs, ours = (each.model.layers[0].get_submodule(fine) for each in (original, quantized))
    target, corrected = output_of(original, theirs, sink), output_of(quantized, ours, sink)
    ours.weight.data = theirs.weight.data
    left = (corrected - target).norm() / (output_of(quantized, ours, sink) - target).norm()
    assert left < (0.12 if coarse == "up_proj" else 0.4)  # as an ordinary token, it would keep over 0.6
