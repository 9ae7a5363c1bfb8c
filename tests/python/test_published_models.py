"""Published checkpoints differ from freshly saved ones, in their configs' keys and in their tokenizers."""

import json

import numpy as np
import pytest
from pytest import approx
from reference_models import assert_same_perplexity, load, make_layout, scores
from tokenizers import Tokenizer, models

BETAS = {"beta_fast": 32, "beta_slow": 1}
SECTIONS = {"mrope_interleaved": True, "mrope_section": [3, 3, 2], "rope_type": "default"}


def yarn(factor, trained, **keys):
    scaling = {"factor": factor, "original_max_position_embeddings": trained} | keys
    return {"rope_scaling": scaling, "max_position_embeddings": factor * trained}


# What the language model's config lacks, and what it has instead, beside a rope_theta.
CONFIGS = {
    "gpt-oss": ((), yarn(32, 4096, rope_type="yarn", truncate=False, **BETAS) | {"experts_per_token": 2}),
    "deepseek v3": (
        ("head_dim",),
        yarn(40, 4096, type="yarn", mscale=1.0, mscale_all_dim=1.0, **BETAS)
        | {"ep_size": 1, "moe_layer_freq": 1, "num_nextn_predict_layers": 1},
    ),
    "olmo3": ((), yarn(8, 8192, rope_type="yarn", attention_factor=1.2079, **BETAS)),
    "qwen3 vl": ((), {"rope_scaling": SECTIONS}),
    "qwen3 vl moe": ((), {"rope_scaling": SECTIONS, "tie_word_embeddings": True}),
    "seed_oss": ((), {"rope_scaling": {"rope_type": "default"}}),
    "qwen3 next": (("layer_types",), {"partial_rotary_factor": 0.25, "full_attention_interval": 2}),
    "minimax m2": (
        ("partial_rotary_factor",),
        {"rotary_dim": 8, "shared_intermediate_size": 0, "attn_type_list": [1, 1]},
    ),
    "smollm3": ((), yarn(2, 65536, type="yarn")),
}


def edit(model, change):
    config = json.loads((model / "config.json").read_text())
    change(config, config.get("text_config", config))
    (model / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("layout", CONFIGS)
def test_keys_in_their_makers_forms(omniq, tmp_path, layout):
    def publish(whole, text):
        for key in ("rope_parameters", *CONFIGS[layout][0]):
            text.pop(key, None)
        text.update({"rope_theta": 5e5, "rope_scaling": None} | CONFIGS[layout][1])

    model = make_layout(tmp_path, layout)
    edit(model, publish)
    assert_same_perplexity(omniq, model)


def test_a_qwen2_5_vl_that_is_tied_in_its_text_config_alone(omniq, tmp_path):
    model = make_layout(tmp_path, "qwen2.5 vl", tie_word_embeddings=True)
    edit(model, lambda whole, text: text.update(tie_word_embeddings=whole.pop("tie_word_embeddings")))
    assert_same_perplexity(omniq, model)


@pytest.mark.parametrize("layout", ["gemma2", "gemma4"])
def test_every_window_of_a_gemma_has_a_bos_that_its_tokenizer_does_not_add(omniq, tmp_path, layout):
    model, letters, bos = make_layout(tmp_path / "model", layout), "abcdefgh", 8
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.add_special_tokens(["<bos>"])
    tokenizer.save(str(model / "tokenizer.json"))
    ids, text = np.random.default_rng(0).integers(0, len(letters), (20, 15)), tmp_path / "text.txt"
    text.write_text("".join(letters[i] for i in ids.flat))
    np.save(tmp_path / "ids.npy", np.insert(ids, 0, bos, axis=1))
    found = omniq.result("eval", model, "--text", text, "--seqlen", 16)
    assert found["perplexity"] == approx(scores(load(model), tmp_path / "ids.npy")["perplexity"], rel=2e-5)
    plan = omniq.result("calibrate", model, "--dry-run", "--calib", text, "--seqlen", 16)
    assert plan["calibration"]["nsamples"] == len(ids)


def test_moonlights_tokenizer_is_refused_by_name(omniq, tiny):
    (tiny / "tiktoken.model").write_text("IQ== 0\n")
    done = omniq.run("calibrate", tiny, "--dry-run")
    assert done.returncode == 2
    assert "tiktoken.model (tiktoken) is not supported" in done.stderr and ".npy" in done.stderr
