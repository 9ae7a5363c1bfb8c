"""The Fisher information against autograd through transformers, and what two-sided feedback earns with it."""

import json
import subprocess

import numpy as np
import pytest
import torch
from programs import weights
from reference_models import LAYOUTS, load, make_model
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

FEEDBACK_ALONE = ["--no-let", "--epochs", 0, "--rounding-steps", 0, "--polish-steps", 0]


def output_gradients(model, ids, skips):
    outputs = {}
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear | Conv1D):
            layer.register_forward_hook(lambda _, __, output, name=name: outputs.update({name: output}))
    steps = torch.arange(ids.shape[1])
    logits = model(ids, position_ids=steps + (steps > 0) * skips[:, None], attention_mask=torch.ones_like(ids)).logits
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), reduction="sum")
    gradients = torch.autograd.grad(loss, list(outputs.values()))
    return {name: g.reshape(ids.numel(), -1).double() for name, g in zip(outputs, gradients, strict=True)}


@pytest.mark.parametrize(
    ("layout", "parts"), [("llama", 6), ("gpt2", 6), ("gemma2", 6), ("phi3", 6), ("opt post-norm", 6), ("qwen3 moe", 5)]
)
def test_the_matrices_match_autograd(build_dir, tmp_path, layout, parts):
    family, settings = LAYOUTS.get(layout, (layout, {}))
    directory = make_model(tmp_path / "model", family, **settings)
    dump = json.loads(subprocess.check_output([build_dir / "tests/calibrate/dump-fisher", directory]))
    model, skips = load(directory), torch.tensor(dump["skips"])
    gradients = output_gradients(model, torch.tensor(dump["ids"]).view(len(skips), -1), skips)
    head_size = getattr(model.config, "head_dim", 16)
    assert len(dump["matrices"]) == parts
    for name, values in dump["matrices"].items():
        stack = (
            [name.replace("q_proj", each) for each in ("q_proj", "k_proj", "v_proj")] if "q_proj" in name else [name]
        )
        rows = round(len(values) ** 0.5)
        g = torch.cat([gradients[each] for each in stack], 1)
        g = (torch.nn.functional.normalize(g) * g.shape[1] ** 0.5)[:, :rows]
        span = torch.arange(rows) // (head_size if name.endswith(("q_proj", "qkv_proj", "c_attn")) else rows)
        expected = (g.T @ g * (span[:, None] == span)).tril()
        ours = torch.tensor(values).view(rows, rows).double()
        torch.testing.assert_close(ours, expected, rtol=0, atol=1e-3 * float(expected.max()), msg=name)


def with_a_narrow_head(directory, **sizes):
    """The head reads only four directions of the stream, so errors that are steered into the others cost little. Nearly
    all of them come from the layers that write to it, since the others stay in float."""
    model = make_model(directory, "llama", num_hidden_layers=1, **sizes)
    tensors = load_file(model / "model.safetensors")
    head = tensors["lm_head.weight"]
    tensors["lm_head.weight"] = head[:, :4] @ head[:4] * 3
    tensors["model.layers.0.mlp.down_proj.weight"] *= 0.2
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    np.save(model / "tokens.npy", np.random.default_rng(0).integers(0, 120, (64, 32)))
    np.save(model / "unseen.npy", np.random.default_rng(1).integers(0, 120, (32, 32)))
    return model


def kl_with(omniq, program, model, output, tokens, *flags):
    report = program.calibrate(model, output, "--overwrite", "--fisher-tokens", tokens, *FEEDBACK_ALONE, *flags)
    assert report["training"]["fisher_tokens"] == tokens and report["blocks"][0]["second_order"]
    return omniq.result("eval", output, "--reference", model, "--text", model / "unseen.npy")["kl"]


WRITERS_ALONE = ["--ignore", "re:.*(q|k|v|gate|up)_proj"]


@pytest.mark.parametrize("compute_type", [None, "f16", "bf16"])
def test_errors_go_where_they_cost_the_least(omniq, card, tmp_path, compute_type):
    model, output = with_a_narrow_head(tmp_path / "model"), tmp_path / "out"
    program, flags = (card(), ["--compute-type", compute_type]) if compute_type else (omniq, [])
    one_sided = kl_with(omniq, omniq, model, output, 0, *WRITERS_ALONE)
    assert kl_with(omniq, program, model, output, 1024, *WRITERS_ALONE, *flags) < 0.8 * one_sided


def test_so_they_do_with_super_scales(omniq, tmp_path):
    model = with_a_narrow_head(tmp_path / "model", hidden_size=256, intermediate_size=256)
    flags = ["--gguf-type", "q3_k", "--layer-bits", "lm_head=8", "--layer-bits", "embed_tokens=8", *WRITERS_ALONE]
    one_sided, two_sided = (kl_with(omniq, omniq, model, tmp_path / "o.gguf", tokens, *flags) for tokens in (0, 1920))
    assert two_sided < 0.9 * one_sided


def test_the_tokens_become_whole_windows_of_those_that_train(omniq, tiny, tmp_path):
    length = np.load(tiny / "tokens.npy").shape[1]
    plans = [omniq.calibrate(tiny, tmp_path / "out", "--dry-run", "--fisher-tokens", n) for n in (0, 1, 10**6)]
    assert [plan["training"]["fisher_tokens"] for plan in plans] == [0, length, 15 * length]


def test_a_card_without_room_for_the_matrices_gives_the_same_bytes(card, tmp_path):
    model = make_model(tmp_path / "model", "llama", num_hidden_layers=12, intermediate_size=32)
    np.save(model / "tokens.npy", np.random.default_rng(0).integers(0, 120, (16, 32)))
    flags = ["--compute-type", "f32", "--no-lwc", "--fisher-tokens", 480, *FEEDBACK_ALONE[:1], *FEEDBACK_ALONE[3:]]
    roomy = card(capability=80).calibrate(model, tmp_path / "roomy", *flags)
    cramped = card(capability=80, memory_mib=4 + (roomy["device_memory_bytes"] >> 20) - 2)
    with_room, without = (
        next(stage for stage in report["stages"] if stage["name"] == "Fisher information")
        for report in (roomy, cramped.calibrate(model, tmp_path / "cramped", *flags))
    )
    assert with_room["bytes_from_device"] == 0 < without["bytes_from_device"]
    assert with_room["bytes_to_device"] < without["bytes_to_device"]
    assert weights(tmp_path / "roomy") == weights(tmp_path / "cramped")
