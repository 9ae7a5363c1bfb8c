"""Small random models made by transformers, and scores computed by it."""

import copy
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from programs import Omniq
from pytest import approx
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

SHARED = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 64}
LLAMA = SHARED | {"intermediate_size": 96, "num_key_value_heads": 2}
GEMMA = LLAMA | {"head_dim": 24}
ALTERNATING = ["sliding_attention", "full_attention"]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED_EXPERT = {"shared_expert_intermediate_size": 64}
ROUTED = {"n_routed_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "first_k_dense_replace": 1}
ROUTED |= {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.5}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
LATENT |= {"num_key_value_heads": 4}
DELTA = LLAMA | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
DELTA |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
GEMMA4 = LLAMA | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 7, "layer_types": ALTERNATING}
SIZES: dict[str, dict[str, Any]] = {
    "llama": LLAMA,
    "gpt2": {"n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 48},
    "opt": SHARED | {"ffn_dim": 96},
    "falcon": SHARED,
    "mistral": LLAMA,
    "mixtral": LLAMA | {"num_local_experts": 4},
    "qwen2": LLAMA,
    "qwen3": LLAMA | {"head_dim": 24},
    "qwen3_moe": LLAMA | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
    "gemma": GEMMA,
    "gemma2": GEMMA,
    "gemma3_text": GEMMA,
    "gemma3": {},
    "phi3": LLAMA,
    "ministral": LLAMA | {"head_dim": 16},
    "ministral3": LLAMA | {"head_dim": 16},
    "smollm3": LLAMA,
    "granite": LLAMA,
    "olmo2": LLAMA,
    "olmo3": LLAMA,
    "cohere2": LLAMA,
    "seed_oss": LLAMA | {"head_dim": 16},
    "lfm2": LLAMA | {"block_multiple_of": 32, "full_attn_idxs": [1]},
    "qwen2_moe": LLAMA | EXPERTS | SHARED_EXPERT,
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | EXPERTS | SHARED_EXPERT,
    "qwen3_next": DELTA | EXPERTS | SHARED_EXPERT,
    "gemma4_text": GEMMA4 | {"hidden_size_per_layer_input": 0},
    "glm4": LLAMA | {"head_dim": 16},
    "glm4_moe": LLAMA | ROUTED | {"head_dim": 16},
    "deepseek_v3": LLAMA | ROUTED | LATENT,
    "minimax_m2": LLAMA | {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": LLAMA | {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 7},
}


def rope(**settings: Any) -> dict[str, Any]:
    return {"rope_parameters": {"rope_theta": 500.0, "rope_type": "default"} | settings}


def wrapped(text: dict[str, Any], vision: dict[str, Any], **settings: Any) -> dict[str, Any]:
    tokens = {"vocab_size": 120, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
    return {"text_config": tokens | text, "vision_config": vision} | settings


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
MSCALE = {"mscale": 1.0, "mscale_all_dim": 1.0}
WINDOWS = {"sliding_window": 7, "layer_types": ALTERNATING}
MINISTRAL3 = rope(**YARN, **MSCALE, llama_4_scaling_beta=0.5)
GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 1.5, "residual_multiplier": 0.4, "attention_multiplier": 0.2}
KEYS_ARE_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 3.0}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
QWEN_TOWER |= {"patch_size": 2, "num_position_embeddings": 16}
DEEPSTACK = QWEN_TOWER | {"deepstack_visual_indexes": [0]}
SECTIONS = {"head_dim": 16} | rope(mrope_section=[3, 3, 2])
QWEN3_5_SECTIONS = rope(mrope_section=[2, 1, 1], partial_rotary_factor=0.25)
GEMMA3 = {"sliding_window": 7, "layer_types": ALTERNATING, "query_pre_attn_scalar": 20}
VISION = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
PIXTRAL = VISION | {"model_type": "pixtral", "head_dim": 8, "image_size": 8, "patch_size": 2}
GEMMA4_TOWER = VISION | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "position_embedding_size": 16}
UNIFIED_TOWER = {"patch_size": 2, "mm_embed_dim": 32, "mm_posemb_size": 16, "output_proj_dims": 32}
MUSE = (
    LLAMA | WINDOWS | {"head_dim": 16, "qk_scale_factor": 1.5, "output_multiplier": 0.7, "final_logit_softcapping": 3.0}
)
MUSE_TOWER = VISION | {"patch_size": 2}
# Windows and caps are small enough to matter.
LAYOUTS: dict[str, tuple[str, dict[str, Any]]] = {
    "opt": ("opt", {}),
    "opt post-norm": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 32}),
    "falcon 7b": ("falcon", {}),
    "falcon 40b": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon 11b": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2, "num_ln_in_parallel_attn": 1}),
    "falcon rw": (
        "falcon",
        {"multi_query": False, "parallel_attn": False, "alibi": True, "bias": True}
        | {"hidden_size": 96, "num_attention_heads": 6},
    ),
    "mistral": ("mistral", {"sliding_window": 7}),
    "mixtral": ("mixtral", {"sliding_window": 9}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True, "attention_bias": True}),
    "qwen3 moe": ("qwen3_moe", {"mlp_only_layers": [0]}),
    "qwen3 moe normalized": ("qwen3_moe", {"norm_topk_prob": True}),
    "gemma": ("gemma", {}),
    "gemma2": (
        "gemma2",
        {"sliding_window": 7, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0}
        | {"query_pre_attn_scalar": 20},
    ),
    "gemma3 text": ("gemma3_text", GEMMA3),
    "gemma3 with images": (
        "gemma3",
        {"text_config": GEMMA | GEMMA3 | {"vocab_size": 120}, "mm_tokens_per_image": 4}
        | {"vision_config": VISION | {"image_size": 8, "patch_size": 2}},
    ),
    "phi3": ("phi3", {"sliding_window": 7, "partial_rotary_factor": 0.5}),
    "ministral": ("ministral", WINDOWS),
    "ministral3": ("ministral3", MINISTRAL3),
    "mistral3": ("mistral3", wrapped(SIZES["ministral3"] | MINISTRAL3 | {"model_type": "ministral3"}, PIXTRAL)),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "granite": ("granite", GRANITE),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", WINDOWS | {"rope_scaling": YARN}),
    "cohere2": ("cohere2", WINDOWS | {"logit_scale": 0.7}),
    "seed_oss": ("seed_oss", {}),
    "lfm2": ("lfm2", {}),
    "qwen2 moe": ("qwen2_moe", {}),
    "qwen2.5 vl": ("qwen2_5_vl", wrapped(LLAMA | rope(mrope_section=[2, 3, 3]), QWEN_TOWER | {"window_size": 8})),
    "qwen3 vl": ("qwen3_vl", wrapped(LLAMA | SECTIONS, DEEPSTACK)),
    "qwen3 vl moe": ("qwen3_vl_moe", wrapped(LLAMA | SECTIONS | EXPERTS | {"moe_intermediate_size": 96}, DEEPSTACK)),
    "qwen3.5 text": ("qwen3_5_text", QWEN3_5_SECTIONS),
    "qwen3.5 moe text": ("qwen3_5_moe_text", QWEN3_5_SECTIONS),
    "qwen3.5": ("qwen3_5", wrapped(DELTA | QWEN3_5_SECTIONS, QWEN_TOWER, tie_word_embeddings=True)),
    "qwen3.5 moe": ("qwen3_5_moe", wrapped(SIZES["qwen3_5_moe_text"] | QWEN3_5_SECTIONS, QWEN_TOWER)),
    "qwen3 next": ("qwen3_next", {}),
    "gemma4 text": ("gemma4_text", {}),
    "gemma4 moe text": ("gemma4_text", KEYS_ARE_VALUES | GEMMA4_EXPERTS),
    "gemma4": ("gemma4", wrapped(SIZES["gemma4_text"] | KEYS_ARE_VALUES, GEMMA4_TOWER)),
    "gemma4 unified": ("gemma4_unified", wrapped(GEMMA4 | KEYS_ARE_VALUES, UNIFIED_TOWER)),
    "glm4": ("glm4", {}),
    "glm4 moe": ("glm4_moe", {"use_qk_norm": True, "attention_bias": True}),
    "deepseek v3": ("deepseek_v3", rope(**YARN, **MSCALE)),
    "moonlight": ("deepseek_v3", {"q_lora_rank": None, "n_shared_experts": 2, "v_head_dim": 32}),
    "minimax m2": ("minimax_m2", {"rotary_dim": 8}),
    "gpt-oss": ("gpt_oss", rope(**YARN)),
    "muse glimmer": ("muse_glimmer", wrapped(MUSE, MUSE_TOWER, out_hidden_size=64, projector_hidden_size=32)),
}
# Between them these have all of the arithmetic. A test that takes `any_layout` meets the others with --long.
DISTINCT = ["opt post-norm", "falcon 7b", "falcon rw", "mixtral", "qwen3 moe", "gemma2", "gemma3 with images", "phi3"]
DISTINCT += ["mistral3", "granite", "olmo3", "cohere2", "lfm2", "qwen3.5", "qwen3 next", "gemma4 moe text", "glm4"]
DISTINCT += ["deepseek v3", "gpt-oss", "muse glimmer"]


def auto_class(config: Any) -> Any:
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def stored_less_one(family: str, gain: str) -> bool:
    if family.startswith(("qwen3_5", "qwen3_next")):
        return "linear_attn" not in gain
    return ".layers." in gain if family == "muse_glimmer" else "gemma" in family and "gemma4" not in family


def make_model(
    directory: Path, family: str, dtype: torch.dtype = torch.float32, shard_size: str = "1GB", **settings: Any
) -> Path:
    """Weights are large enough, and norms and biases uneven enough, that a mistake in any of them shows."""
    torch.manual_seed(0)
    tokens = {"vocab_size": 120, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
    config = AutoConfig.for_model(family, **copy.deepcopy(tokens | SIZES.get(family, {}) | settings))
    model = auto_class(config).from_config(config)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith(("weight", "scale"))
        is_whole = is_gain and not stored_less_one(family, name)
        parameter.data = (
            (0.3 if is_gain else 0.15) * torch.randn_like(parameter) + is_whole - 2 * name.endswith("A_log")
        )
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "e_score_correction_bias")):
            buffer += 0.2 * torch.randn_like(buffer)
    model.to(dtype).save_pretrained(directory, max_shard_size=shard_size)
    np.save(directory / "tokens.npy", np.random.default_rng(0).integers(0, 120, (8, 40)))
    return directory


def make_layout(directory: Path, layout: str, **changes: Any) -> Path:
    family, settings = LAYOUTS[layout]
    return make_model(directory, family, **settings | changes)


def edit_config(directory: Path, remove: tuple[str, ...] = (), **changes: Any) -> None:
    path = directory / "config.json"
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in remove}
    path.write_text(json.dumps(kept | changes))


def load(directory: Path | str, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
    # Gemma 2's default attention leaves out the soft cap.
    config = AutoConfig.from_pretrained(directory)
    if config.model_type == "gemma2":
        options["attn_implementation"] = "eager"
    loader = options.pop("loader", None) or auto_class(config).from_pretrained
    model, info = loader(directory, dtype=dtype, device_map="cpu", output_loading_info=True, **options)
    assert not info["missing_keys"], info
    return model


def log_probabilities(model: Any, ids: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return torch.log_softmax(model(ids).logits.double(), -1)


def scores(model: Any, tokens: Path, reference: Any = None) -> dict[str, float]:
    ids = torch.from_numpy(np.load(tokens)).long()
    own = log_probabilities(model, ids)
    result = {"perplexity": math.exp(-own[:, :-1].gather(-1, ids[:, 1:, None]).mean())}
    if reference is not None:
        other = log_probabilities(reference, ids)
        result["kl"] = float((other.exp() * (other - own)).sum(-1).mean())
        result["top1_agreement"] = float((other.argmax(-1) == own.argmax(-1)).double().mean())
    return result


def assert_same_perplexity(omniq: Omniq, model: Path) -> None:
    ours = omniq.result("eval", model, "--text", model / "tokens.npy")
    assert ours["perplexity"] == approx(scores(load(model), model / "tokens.npy")["perplexity"], rel=2e-5)
    assert ours["tokens"] == 8 * 39


def assert_loads_and_scores_alike(
    omniq: Omniq, model: Path, output: Path, dtype: Any, tolerance: float, **options: Any
) -> None:
    tokens = model / "tokens.npy"
    ours = omniq.result("eval", output, "--reference", model, "--text", tokens)
    loaded = load(output, dtype, **options)
    theirs = scores(loaded, tokens, load(model))
    assert ours["perplexity"] == approx(theirs["perplexity"], rel=tolerance)
    assert ours["kl"] == approx(theirs["kl"], rel=10 * tolerance, abs=tolerance / 10)
    assert ours["top1_agreement"] == approx(theirs["top1_agreement"], abs=0.004 + 10 * tolerance)
    assert loaded.generate(torch.tensor([[5, 6, 7]]), min_new_tokens=4, max_new_tokens=4).shape == (1, 7)
