"""Learned rounding and polishing against PyTorch's autograd through transformers.

Adam's first step moves every parameter against the sign of its gradient. So the difference between an output with one
step and one with none shows those signs. All windows are the same, so the held-out one judges what was trained on.
"""

import numpy as np
import pytest
import torch
from reference_models import load, make_model
from torch_step import token_losses

GROUP = 16
FAMILIES = pytest.mark.parametrize(
    ("family", "settings", "depth"),
    [("llama", {"attention_bias": True}, "num_hidden_layers"), ("gpt2", {"n_positions": 40}, "n_layer")],
    ids=["llama", "gpt2"],
)


def before_and_after(omniq, model, tmp_path, *one_step):
    window = np.load(model / "tokens.npy")[:1]
    np.save(model / "tokens.npy", window.repeat(4, axis=0))
    flags = ["--format", "dense", "--wbits", 2, "--group-size", GROUP, "--epochs", 0, "--no-second-order"]
    flags += ["--compute-type", "f32", "--sampled-tokens", 0]
    omniq.calibrate(model, tmp_path / "before", *flags, "--rounding-steps", 0, "--polish-steps", 0)
    report = omniq.calibrate(model, tmp_path / "after", *flags, *one_step)
    return report, torch.from_numpy(window).long(), load(tmp_path / "before"), load(tmp_path / "after")


def in_groups(family, tensor):
    return (tensor.T if family == "gpt2" else tensor).reshape(-1, GROUP)


def assert_downhill(name, change, gradient):
    """Leaves out gradients so small that the order of a sum could turn them."""
    clear = gradient.abs() > 1e-3 * gradient.abs().max()
    assert clear.sum() > 10 and (change[clear] * gradient[clear] < 0).all(), name


@FAMILIES
def test_a_polishing_step_follows_the_gradient_of_the_whole_models_kl(omniq, tmp_path, family, settings, depth):
    model = make_model(tmp_path / "model", family, **settings, **{depth: 3})
    report, ids, before, after = before_and_after(omniq, model, tmp_path, "--rounding-steps", 0, "--polish-steps", 1)
    original = load(model)(ids).logits.log_softmax(-1).detach()
    kl = (original.exp() * (original - before(ids).logits.log_softmax(-1))).sum(-1).mean()
    kl.backward()
    assert report["whole_model"]["kept"] == "polished"
    assert report["whole_model"]["blockwise_kl"] == pytest.approx(kl.item(), rel=1e-4)
    assert report["whole_model"]["polished_kl"] == pytest.approx(report["eval"]["kl"], rel=1e-4)
    for (name, old), new in zip(before.named_parameters(), after.parameters(), strict=True):
        if any(part in name for part in ("embed", "wte", "wpe", "lm_head", "ln_f.bias")):
            assert torch.equal(old, new), name
        elif old.ndim == 1:
            assert_downhill(name, new - old, old.grad)
        else:  # only a group's step moves, so its weights grow or shrink together
            growth = in_groups(family, new * old).sum(1) - in_groups(family, old * old).sum(1)
            assert_downhill(name, growth, in_groups(family, old.grad * old).sum(1))


@FAMILIES
def test_a_rounding_step_moves_codes_against_the_gradient_of_the_blocks_loss(omniq, tmp_path, family, settings, depth):
    model = make_model(tmp_path / "model", family, **settings, **{depth: 1})
    one_step = ["--rounding-steps", 1, "--rounding-lr", 0.03, "--polish-steps", 0]
    report, ids, before, after = before_and_after(omniq, model, tmp_path, *one_step)
    assert report["blocks"][0]["rounding"]

    def block_output(whole):
        setattr(whole.base_model, "ln_f" if family == "gpt2" else "norm", torch.nn.Identity())
        return whole.base_model(ids).last_hidden_state

    target = block_output(load(model)).detach()
    assert report["blocks"][0]["loss"] == pytest.approx(token_losses(block_output(after), target).mean().item(), 1e-4)
    token_losses(block_output(before), target).mean().backward()
    for (name, old), new in zip(before.named_parameters(), after.parameters(), strict=True):
        if old.ndim == 2 and (".h." in name or ".layers." in name):
            change, gradient = in_groups(family, new - old), in_groups(family, old.grad)
            moved = change.abs() > 0.2 * in_groups(family, old).abs().amax(1, keepdim=True)  # by a code, not its step
            assert_downhill(name, change[moved], gradient[moved])
