"""Every family and layout against transformers, on small random models."""

import json
import re

import numpy as np
import pytest
import torch
from pytest import approx
from reference_models import (
    GEMMA4_EXPERTS,
    LAYOUTS,
    assert_loads_and_scores_alike,
    assert_same_perplexity,
    edit_config,
    load,
    make_layout,
    scores,
    stored_less_one,
)
from safetensors.torch import load_file, save_file


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return {name: make_layout(root / name, name) for name in LAYOUTS}


def perplexity(omniq, model):
    return omniq.result("eval", model, "--text", model / "tokens.npy")["perplexity"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_float_predictions(omniq, models, layout):
    assert_same_perplexity(omniq, models[layout])


NEED_OUR_LOADER = ["qwen3 vl moe", "gemma4 moe text"]  # transformers is not told how to stack their packed experts
INNER = r"[qk]_(layer)?norm|_[ab]_layernorm|linear_attn.norm|(q|kv)_b_proj"


def with_outlier_columns(model, layout):
    """Moves a factor from a few channels of each norm to the columns that read them, which is what LET can undo.

    On evenly random weights it gains next to nothing, and the last digit would decide whether a block keeps it.
    """
    tensors, factor = load_file(model / "model.safetensors"), 4
    for name, tensor in tensors.items():
        if "vision" in name or not re.search(r"\.(layers|h)\.", name) or re.search(INNER, name):
            continue
        if re.search(r"norm(_.)?\.|\.ln_", name):
            offset = float(stored_less_one(LAYOUTS[layout][0], name))
            tensor[::16] = (tensor[::16] + offset) / factor - offset
        elif tensor.ndim == 2 and not re.search(r"(o_proj|out_proj|dense|down_proj|fc2|4h_to_h|w2)\.", name):
            tensor[:, ::16] *= factor
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    return model


def test_calibration_beats_rtn_and_loads(omniq, package, tmp_path, any_layout):
    """The KL of two models depends on every logit of both."""
    model = with_outlier_columns(make_layout(tmp_path / "model", any_layout), any_layout)
    tokens = model / "tokens.npy"
    # With only one window held out, a few tokens that change experts would decide what a block keeps.
    np.save(tmp_path / "other.npy", np.random.default_rng(1).integers(0, 120, (64, 40)))
    flags = ["--calib", tmp_path / "other.npy", "--let", "--wbits", 3]
    assert all(block["let"] for block in omniq.result("calibrate", model, "-o", tmp_path / "out", *flags)["blocks"])
    loader = package.load if any_layout in NEED_OUR_LOADER else None
    assert_loads_and_scores_alike(omniq, model, tmp_path / "out", torch.float32, 1e-4, loader=loader)
    omniq.calibrate(model, tmp_path / "rtn", "--method", "rtn", "--wbits", 3)
    ours, rtn = (
        omniq.result("eval", tmp_path / name, "--reference", model, "--text", tokens) for name in ("out", "rtn")
    )
    assert ours["kl"] < 0.8 * rtn["kl"]


@pytest.mark.parametrize("layout", [*NEED_OUR_LOADER, "gemma4"])
def test_our_loader_takes_only_experts_that_transformers_decodes_right(omniq, package, tmp_path, layout):
    with_experts = {"text_config": LAYOUTS["gemma4"][1]["text_config"] | GEMMA4_EXPERTS} if layout == "gemma4" else {}
    model = make_layout(tmp_path / "model", layout, **with_experts)
    before = scores(load(model), model / "tokens.npy")
    omniq.calibrate(model, tmp_path / "out")
    assert_loads_and_scores_alike(omniq, model, tmp_path / "out", torch.float32, 1e-4, loader=package.load)
    assert scores(load(model), model / "tokens.npy") == before
    assert package.load(tmp_path, subfolder="out", output_hidden_states=True).config.output_hidden_states
    assert package.load(tmp_path, subfolder="model", output_hidden_states=True).config.output_hidden_states
    with pytest.raises(ValueError, match=r"omniq\.load"):
        load(tmp_path / "out")
    omniq.calibrate(model, tmp_path / "nvfp4", "--scheme", "NVFP4A16", "--method", "rtn")
    with pytest.raises(ValueError, match="only for vLLM"):
        package.load(tmp_path / "nvfp4")


def test_strong_let_scales_are_folded_into_the_output(omniq, tmp_path, any_layout):
    """In bf16, and at 8 bits, where a wrong fold would stand out from the rounding."""
    model = make_layout(tmp_path / "model", any_layout, dtype=torch.bfloat16)
    flags = ["--method", "omniquant", "--let", "--let-lr", 0.05, "--wbits", 8, "--format", "dense"]
    report = omniq.calibrate(model, tmp_path / "out", *flags)
    kl = scores(load(tmp_path / "out"), model / "tokens.npy", load(model))["kl"]
    if not kl < 0.01:  # with many experts, plain rounding moves that much too
        omniq.calibrate(model, tmp_path / "rtn", "--method", "rtn", *flags[-4:])
        assert kl < 2 * scores(load(tmp_path / "rtn"), model / "tokens.npy", load(model))["kl"]
    assert max(block["fold_drift"] for block in report["blocks"]) < 1e-5


@pytest.mark.parametrize(
    ("layout", "change"),
    [
        *[(name, {"sliding_window": 64}) for name in ("mistral", "mixtral", "qwen2", "gemma2", "gemma3 text", "phi3")],
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("falcon rw", {"alibi": False}),
        ("qwen3 moe", {"norm_topk_prob": True}),
    ],
    ids=str,
)
def test_windows_and_caps_are_small_enough_to_matter(omniq, tmp_path, layout, change):
    model = make_layout(tmp_path, layout)
    before = perplexity(omniq, model)
    edit_config(model, **change)
    assert perplexity(omniq, model) != approx(before, rel=2e-4)


@pytest.mark.parametrize(
    ("layout", "remove", "version_4"),
    [
        ("qwen2", ("layer_types", "rope_parameters"), {"rope_theta": 300.0, "rope_scaling": None}),
        ("mixtral", ("rope_parameters", "dtype"), {"torch_dtype": "float32"}),
        ("gemma", ("rope_parameters",), {"hidden_act": "gelu", "hidden_activation": None}),
        ("gemma2", ("layer_types", "rope_parameters"), {}),
        (
            "gemma3 text",
            ("layer_types", "rope_parameters", "_sliding_window_pattern"),
            {"sliding_window_pattern": 2, "rope_local_base_freq": 50.0, "rope_theta": 2000.0}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
        (
            "phi3",
            ("rope_parameters",),
            {"original_max_position_embeddings": 16, "partial_rotary_factor": 0.5}
            | {"rope_scaling": {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 3.0, 4.0]}},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_configs_of_transformers_4(omniq, tmp_path, layout, remove, version_4):
    model = make_layout(tmp_path, layout)
    edit_config(model, remove, **version_4)
    assert_same_perplexity(omniq, model)


def test_ministral_as_it_is_published(omniq, tmp_path):
    """Its config says that it is a Mistral, and only `layer_types` tells the two apart."""
    model = make_layout(tmp_path, "ministral")
    before = perplexity(omniq, model)
    edit_config(model, model_type="mistral", architectures=["MistralForCausalLM"])
    assert perplexity(omniq, model) == before
    assert_same_perplexity(omniq, model)


def test_an_index_that_misplaces_tensors_among_its_shards(omniq, tmp_path):
    """Some published ones do, or give their size as a float."""
    model = make_layout(tmp_path, "granite", shard_size="50KB")
    before, path = perplexity(omniq, model), model / "model.safetensors.index.json"
    places = json.loads(path.read_text())["weight_map"]
    shuffled = dict(zip(places, reversed(places.values()), strict=True))
    assert shuffled != places
    path.write_text(json.dumps({"metadata": {"total_size": 1e6}, "weight_map": shuffled}))
    assert perplexity(omniq, model) == before


@pytest.mark.parametrize("layout", ["mixtral", "qwen3 moe", "gemma3 with images"])
def test_tensors_saved_as_transformers_5_holds_them(omniq, models, tmp_path, layout):
    model = make_layout(tmp_path / "model", layout)
    load(models[layout]).save_pretrained(model, save_original_format=False)
    assert load_file(model / "model.safetensors").keys() != load_file(models[layout] / "model.safetensors").keys()
    assert perplexity(omniq, model) == perplexity(omniq, models[layout])
    omniq.calibrate(model, tmp_path / "out")
    assert_loads_and_scores_alike(omniq, model, tmp_path / "out", torch.float32, 1e-4)


@pytest.mark.parametrize(
    ("layout", "change"),
    [
        ("opt", {"layer_norm_elementwise_affine": False}),
        ("gemma3 text", {"use_bidirectional_attention": True}),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}),
        ("mistral", {"is_causal": False}),
        ("mistral", {"hidden_act": "relu2"}),
        ("falcon 40b", {"num_ln_in_parallel_attn": 3}),
        ("mixtral", {"num_experts_per_tok": 5}),
        ("gemma2", {"attn_logit_softcapping": 1e-60}),
        ("falcon 7b", {"model_type": "RefinedWebModel"}),
    ],
    ids=str,
)
def test_a_key_that_is_not_implemented_is_refused_by_name(omniq, tmp_path, layout, change):
    model = make_layout(tmp_path / "model", layout)
    edit_config(model, **change)
    done = omniq.run("calibrate", model, "-o", tmp_path / "out", "--calib", model / "tokens.npy")
    assert done.returncode == 2
    assert next(iter(change)) in done.stderr


@pytest.mark.parametrize("layout", ["opt post-norm", "qwen3", "gemma3 text", "phi3"])
def test_gptq_loads(omniq, tmp_path, layout):
    model = make_layout(tmp_path / "model", layout, dtype=torch.float16, head_dim=16)
    omniq.calibrate(model, tmp_path / "out", "--format", "gptq", "--wbits", 3)
    assert_loads_and_scores_alike(omniq, model, tmp_path / "out", torch.float16, 5e-3)


def test_an_expert_that_no_token_reaches_is_sound_and_reported(omniq, tmp_path):
    model = make_layout(tmp_path / "model", "mixtral")
    tensors = load_file(model / "model.safetensors")
    prefix = "model.layers.0."
    tensors["model.embed_tokens.weight"][:, 0] = 3
    tensors[prefix + "self_attn.o_proj.weight"][0] = 0
    tensors[prefix + "post_attention_layernorm.weight"][0] = 1
    tensors[prefix + "block_sparse_moe.gate.weight"][2, 0] = -50
    save_file(tensors, model / "model.safetensors", {"format": "pt"})

    done = omniq.run("calibrate", model, "-o", tmp_path / "out", "--calib", model / "tokens.npy", "--format", "dense")
    assert "in block 0, 1 of 4 experts saw fewer than 16 tokens" in done.stderr
    block = json.loads((tmp_path / "out/omniq-report.json").read_text())["blocks"][0]
    assert block["starved_experts"] == [2]
    assert block["expert_tokens"][2] == 0
    assert sum(block["expert_tokens"]) == 2 * (7 + 28) * 40  # given and sampled windows

    omniq.calibrate(model, tmp_path / "rtn", "--method", "rtn", "--format", "dense")
    x = torch.randn(2000, 64)

    def unseen_expert(directory):
        weights = load_file(directory / "model.safetensors")
        gate, down, up = (weights[f"{prefix}block_sparse_moe.experts.2.w{i}.weight"] for i in (1, 2, 3))
        normed = x * weights[prefix + "post_attention_layernorm.weight"]
        return (torch.nn.functional.silu(normed @ gate.T) * (normed @ up.T)) @ down.T

    errors = [(unseen_expert(tmp_path / name) - unseen_expert(model)).norm() for name in ("out", "rtn")]
    assert errors[0] < 1.1 * errors[1]
