"""GGUF against llama.cpp itself, and against the decoders of its Python package."""

import json
import re
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from programs import Omniq
from pytest import approx
from reference_models import load, log_probabilities, make_layout, make_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

TYPES = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"]
TYPES += ["iq4_nl", "iq4_xs", "mxfp4"]
WIDE = {"hidden_size": 256, "intermediate_size": 256}
BRIEF = ["--effort", "quick", "--rounding-steps", 4, "--polish-steps", 2]
USUAL_GEMMA = {"query_pre_attn_scalar": 24}
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
LONG = {"rope_type": "longrope", "short_factor": [1.0, 2.0, 3.0, 4.0], "long_factor": [1.0, 2.0, 3.0, 4.0]}


def rope(**settings):
    return {"rope_parameters": {"rope_theta": 500.0, **settings}}


FAMILIES = {
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama 3": ("llama", {"tie_word_embeddings": True} | rope(rope_type="llama3", **LLAMA_3)),
    "llama, linear": ("llama", rope(rope_type="linear", factor=4.0)),
    "gpt2": ("gpt2", {}),
    "falcon 7b": ("falcon", {}),
    "falcon 40b": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "mistral": ("mistral", {"head_dim": 32}),
    "mixtral": ("mixtral", {}),
    "qwen2, yarn": ("qwen2", rope(rope_type="yarn", factor=4.0, original_max_position_embeddings=16)),
    "qwen3": ("qwen3", {}),
    "qwen3 moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", USUAL_GEMMA | {"sliding_window": 7, "attn_logit_softcapping": 1.5}),
    "gemma3": ("gemma3_text", USUAL_GEMMA | {"sliding_window": 7, "sliding_window_pattern": 2}),
    "phi3": ("phi3", {"original_max_position_embeddings": 16} | rope(partial_rotary_factor=0.5, **LONG)),
}


def calm(model):
    """With linears as small as a trained model's, llama.cpp's rounding of activations to 8 bits stays slight."""
    tensors = load_file(model / "model.safetensors")
    calmed = {
        name: value * (40 / value.shape[-1]) ** 0.5 if value.ndim == 2 else value for name, value in tensors.items()
    }
    save_file(calmed, model / "model.safetensors", {"format": "pt"})
    return model


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return calm(make_model(tmp_path_factory.mktemp("wide"), "llama", **WIDE))


def assert_llama_cpp_agrees(omniq, llama_cpp, model, file):
    tokens, saved = model / "tokens.npy", file.with_suffix(".npy")
    command = [sys.executable, Path(__file__).with_name("llama_logits.py"), llama_cpp, file, tokens, saved]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    ids = torch.from_numpy(np.load(tokens)).long()
    theirs, original = torch.from_numpy(np.load(saved)).double().log_softmax(-1), log_probabilities(load(model), ids)
    ours = omniq.result("eval", file, "--reference", model, "--text", tokens)
    assert ours["perplexity"] == approx(float((-theirs[:, :-1].gather(-1, ids[:, 1:, None]).mean()).exp()), rel=5e-3)
    kl = float((original.exp() * (original - theirs)).sum(-1).mean())
    assert ours["kl"] == approx(kl, rel=0.05, abs=2e-3)
    return kl


def types_in(file):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_runs_each_family_as_the_original(omniq, llama_cpp, tmp_path, family):
    model_type, settings = FAMILIES[family]
    model = calm(make_model(tmp_path / "model", model_type, **settings))
    omniq.calibrate(model, tmp_path / "out.gguf", "--wbits", 8, "--let", *BRIEF)
    assert assert_llama_cpp_agrees(omniq, llama_cpp, model, tmp_path / "out.gguf") < 3e-3


@pytest.mark.parametrize("name", TYPES)
def test_each_type_runs_as_it_was_learned(omniq, llama_cpp, wide, tmp_path, name):
    report = omniq.calibrate(wide, tmp_path / "out", "--gguf-type", name, *BRIEF)
    file = tmp_path / "out/model.gguf"
    assert (report["format"], report["gguf_type"], report["bytes"]) == ("gguf", name, file.stat().st_size)
    assert {kind for tensor, kind in types_in(file).items() if re.search("attn_[qkvo]|ffn_[gud]", tensor)} == {
        name.upper()
    }
    kl = assert_llama_cpp_agrees(omniq, llama_cpp, wide, file)
    rtn = omniq.calibrate(wide, tmp_path / "rtn.gguf", "--gguf-type", name, "--method", "rtn")
    assert report["blocks"][0]["loss"] < report["blocks"][0]["rtn_loss"] == rtn["blocks"][0]["loss"]
    if name != "q8_0":
        assert (
            kl < omniq.result("eval", tmp_path / "rtn.gguf", "--reference", wide, "--text", wide / "tokens.npy")["kl"]
        )


@pytest.mark.parametrize("name", TYPES)
def test_plain_rounding_decodes_to_nearly_the_weights(omniq, wide, tmp_path, name):
    omniq.calibrate(wide, tmp_path / "out.gguf", "--gguf-type", name, "--method", "rtn")
    tensor = next(t for t in gguf.GGUFReader(tmp_path / "out.gguf").tensors if t.name == "blk.1.ffn_up.weight")
    weights = load_file(wide / "model.safetensors")["model.layers.1.mlp.up_proj.weight"].numpy()
    error = gguf.quants.dequantize(tensor.data, tensor.tensor_type) - weights
    coarseness = 2 if name == "mxfp4" else 1.7  # its scales are powers of two
    assert error.std() < coarseness * weights.std() / 2 ** int(re.search(r"\d", name)[0])


@pytest.mark.parametrize("name", ["iq4_nl", "iq4_xs", "mxfp4"])
def test_tables_decode_to_the_gguf_packages_bits(omniq, tmp_path, name):
    model, file = make_model(tmp_path / "model", "qwen2", num_hidden_layers=1, **WIDE), tmp_path / "out.gguf"
    omniq.calibrate(model, file, "--gguf-type", name, "--method", "rtn")
    decoded = {t.name: gguf.quants.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(file).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 1)
    keys = {key: names.get_name(key, (".weight", ".bias")) for key in load_file(model / "model.safetensors")}
    save_file({key: torch.tensor(decoded[own]) for key, own in keys.items()}, model / "model.safetensors")
    ours, theirs = (omniq.result("eval", path, "--text", model / "tokens.npy") for path in (file, model))
    assert ours["perplexity"] == theirs["perplexity"]


def float_gguf(omniq, model, directory):
    """llama-quantize starts from floats, which --ignore gives for all but one layer."""
    omniq.calibrate(
        model,
        directory / "float.gguf",
        "--wbits",
        8,
        "--method",
        "rtn",
        "--ignore",
        r"re:(?!.*\.0\..*(up_proj|c_fc|h_to_4h|w3)$)",
    )
    return directory / "float.gguf"


def quantize(llama_cpp, source, output, name):
    command = [llama_cpp / "bin/llama-quantize", "--allow-requantize", source, output, name, "1"]
    subprocess.run(command, check=True, capture_output=True)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", WIDE | {"num_hidden_layers": 17, "num_key_value_heads": 1, "intermediate_size": 512}),
        ("gpt2", {"n_embd": 256, "n_inner": 256, "n_layer": 6}),
        ("falcon", {"hidden_size": 256, "ffn_hidden_size": 256, "num_hidden_layers": 4}),
        ("mixtral", WIDE | {"num_hidden_layers": 1, "num_local_experts": 8}),
        ("llama", {"intermediate_size": 256}),
    ],
    ids=["llama", "gpt2", "falcon", "mixtral", "fallbacks"],
)
def test_mixes_have_llama_cpps_types(omniq, llama_cpp, tmp_path, family, settings):
    model = make_model(tmp_path / "model", family, **settings)
    np.save(model / "tokens.npy", np.zeros((4, 2), np.int32))
    source = float_gguf(omniq, model, tmp_path)
    for name in ["q2_k_m", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "iq4_nl", "iq4_xs"]:
        omniq.calibrate(model, tmp_path / "ours.gguf", "--gguf-type", name, "--method", "rtn", "--overwrite")
        command = [
            llama_cpp / "bin/llama-quantize",
            "--allow-requantize",
            "--dry-run",
            source,
            name.replace("2_k_m", "2_k"),
        ]
        plan = subprocess.run(command, check=True, capture_output=True, text=True).stderr
        theirs = {tensor: kind.upper() for tensor, kind in re.findall(r"\] +(\S+) +- .*-> .*\((\w+)\)", plan)}
        if name.startswith("iq4"):  # only for want of an importance matrix does it raise the first of these
            last = max(tensor for tensor in theirs if "ffn_down" in tensor)
            theirs |= {tensor: theirs[last] for tensor in theirs if "ffn_down" in tensor}
        ours = types_in(tmp_path / "ours.gguf")
        assert len(theirs) > 4
        assert {tensor: ours[tensor] for tensor in theirs} == theirs, name


@pytest.mark.parametrize("name", ["q2_k", "q3_k_m", "q4_0", "q4_1", "q5_k_m", "iq4_nl", "iq4_xs"])
def test_llama_cpps_own_files_are_read_back(omniq, llama_cpp, wide, tmp_path, name):
    quantize(llama_cpp, float_gguf(omniq, wide, tmp_path), tmp_path / "theirs.gguf", name)
    assert_llama_cpp_agrees(omniq, llama_cpp, wide, tmp_path / "theirs.gguf")


def test_types_with_codebooks_take_ggmls_library(omniq, llama_cpp, wide, tmp_path):
    quantize(llama_cpp, float_gguf(omniq, wide, tmp_path), tmp_path / "theirs.gguf", "iq3_s")
    without, found = (
        Omniq(omniq.build, "cpu", {"OMNIQ_GGML": f"{llama_cpp}/lib/{n}.so"}) for n in ("none", "libggml-base")
    )
    done = without.run("eval", tmp_path / "theirs.gguf", "--text", wide / "tokens.npy")
    assert done.returncode == 2
    assert "is IQ3_S" in done.stderr and "OMNIQ_GGML" in done.stderr
    assert_llama_cpp_agrees(found, llama_cpp, wide, tmp_path / "theirs.gguf")


@pytest.mark.parametrize(("family", "name"), [("llama 3", "f16"), ("gpt2", "bf16"), ("qwen3 moe", "f16")])
def test_a_float_gguf_is_the_original_and_serves_as_a_source(omniq, llama_cpp, tmp_path, family, name):
    model_type, settings = FAMILIES[family]
    model = calm(make_model(tmp_path / "model", model_type, getattr(torch, name.replace("f", "float")), **settings))
    source = tmp_path / f"model-{name}.gguf"
    report = omniq.result("calibrate", model, "-o", source)
    assert (report["gguf_type"], report["bits_per_weight"], report["ignored_layers"]) == (name, 16, [])
    assert set(types_in(source).values()) == {name.upper(), "F32"}
    assert assert_llama_cpp_agrees(omniq, llama_cpp, model, source) < 3e-3

    def quantized(origin, output, *flags):
        report = omniq.result("calibrate", origin, "-o", output, "--calib", model / "tokens.npy", *flags)
        return report, {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(output).tensors}

    plain = ["--gguf-type", "iq4_nl", "--method", "rtn"]
    assert quantized(source, tmp_path / "a.gguf", *plain)[1] == quantized(model, tmp_path / "b.gguf", *plain)[1]
    report, _ = quantized(source, tmp_path / "q8_0.gguf", "--let", *BRIEF)
    assert (
        report["eval"]["kl"] < 3e-3 and assert_llama_cpp_agrees(omniq, llama_cpp, model, tmp_path / "q8_0.gguf") < 3e-3
    )


def test_what_float_ggufs_cannot_do_is_refused(omniq, tiny, tmp_path):
    floats, packed = tmp_path / "bf16.gguf", tmp_path / "q8_0.gguf"
    for output in floats, packed:
        omniq.calibrate(tiny, output, "--method", "rtn")
    for arguments, message in [
        ([tiny, "--gguf-type", "f16", "--rounding-steps", 3], "--rounding-steps would have no effect"),
        ([tiny, "--gguf-type", "f16", "--wbits", 4], "quantizes nothing"),
        ([floats, "--format", "gptq"], "writes only GGUF"),
        ([packed], "already quantized"),
    ]:
        done = omniq.run("calibrate", *arguments, "-o", tmp_path / "out", "--calib", tiny / "tokens.npy")
        assert done.returncode == 2 and message in done.stderr, done.stderr
    before = floats.read_bytes()
    assert omniq.run("calibrate", floats, "-o", floats, "--overwrite").returncode == 2
    assert floats.read_bytes() == before


def test_a_budget_gives_its_four_bit_layers_the_named_type(omniq, wide, tmp_path):
    flags = ["--gguf-type", "iq4_xs", "--target-bits", 4.5, "--method", "rtn"]
    report = omniq.calibrate(wide, tmp_path / "out.gguf", *flags)
    assert report["bits_per_weight"] <= 4.5 and len(report["gguf_layers"]) > 1
    assert {kind for kind in report["gguf_layers"] if "4" in kind} == {"IQ4_XS"}


def test_a_damaged_scale_is_named(omniq, tiny, tmp_path):
    omniq.calibrate(tiny, tmp_path / "out.gguf", "--gguf-type", "q4_0", "--method", "rtn")
    tensor = next(t for t in gguf.GGUFReader(tmp_path / "out.gguf", "r+").tensors if t.name == "blk.1.ffn_up.weight")
    tensor.data[3, :2] = 255
    done = omniq.run("eval", tmp_path / "out.gguf", "--text", tiny / "tokens.npy")
    assert done.returncode == 2
    assert "blk.1.ffn_up.weight has a scale that is not finite" in done.stderr


def test_fallbacks_are_noted(omniq, tmp_path):
    model = make_model(tmp_path / "model", "llama", intermediate_size=72)
    done = omniq.run("calibrate", model, "-o", tmp_path / "out", "--calib", model / "tokens.npy", "--gguf-type", "Q4_K")
    assert done.stderr.count("do not fit") == 1
    assert "Q5_0 in place of Q4_K for the 64 inputs of token_embd, attn_q, attn_k" in done.stderr
    assert "; floats in place of Q4_K for the 72 inputs of ffn_down" in done.stderr
    assert "gguf, 12 layers in Q5_0 (--gguf-type q4_k)\n" in done.stdout
    assert f" -m {tmp_path}/out/model.gguf" in done.stdout
    assert "| Layers in Q5_0 | 12 |" in (tmp_path / "out/README.md").read_text()
    kinds = types_in(tmp_path / "out/model.gguf")
    assert (kinds["blk.0.attn_q.weight"], kinds["blk.0.ffn_down.weight"], kinds["output.weight"]) == (
        "Q5_0",
        "F16",
        "Q8_0",
    )


@pytest.mark.parametrize(
    ("layout", "flags", "message"),
    [
        ("mistral", ["--gguf-type", "q4_k", "--wbits", 3], "--wbits contradicts --gguf-type q4_k"),
        ("mistral", ["--gguf-type", "q4_k", "--symmetric"], "--symmetric contradicts"),
        ("mistral", ["--gguf-type", "q4_0", "--group-size", 64], "--group-size contradicts"),
        ("mistral", ["--gguf-type", "q4"], "may be q2_k, q3_k"),
        ("mistral", ["--wbits", 7], "has no type"),
        ("mistral", ["--format", "awq"], "names a GGUF file"),
        ("mistral", ["--abits", 8], "no place for --abits"),
        ("mistral", ["--max-shard-size", "1MB"], "would have no effect"),
        ("mistral", ["--ignore", "lm_head", "--layer-bits", "lm_head=4"], "--ignore leaves it in float"),
        ("gemma", ["--ignore", "embed_tokens", "--layer-bits", "lm_head=4"], "the table that it is tied to"),
        ("opt", [], "llama.cpp does not run opt"),
        ("falcon rw", [], "does not apply biases"),
        ("qwen3 moe", [], "norm_topk_prob"),
        ("gemma2", [], "query_pre_attn_scalar"),
    ],
)
def test_what_cannot_work_is_refused(omniq, tmp_path, layout, flags, message):
    model = make_layout(tmp_path / "model", layout, **{"sliding_window": None} if layout == "mistral" else {})
    done = omniq.run("calibrate", model, "-o", tmp_path / "out.gguf", "--calib", model / "tokens.npy", *flags)
    assert done.returncode == 2
    assert message in done.stderr
    assert list(tmp_path.iterdir()) == [model]


def test_an_output_that_is_a_file_has_its_report_beside_it(omniq, tiny, tmp_path):
    report = omniq.calibrate(tiny, tmp_path / "out.gguf")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "out.gguf", "out.gguf.omniq-report.json"]
    assert json.loads((tmp_path / "out.gguf.omniq-report.json").read_text())["eval"] == report["eval"]


def test_mixed_widths_take_types_of_their_own(omniq, llama_cpp, wide, tmp_path):
    flags = ["--target-bits", 4, "--layer-bits", "0.mlp.down_proj=8", "lm_head=5", "embed_tokens=16", *BRIEF]
    report = omniq.calibrate(wide, tmp_path / "out.gguf", *flags)
    types = types_in(tmp_path / "out.gguf")
    assert [types[f"{name}.weight"] for name in ("blk.0.ffn_down", "output", "token_embd")] == ["Q8_0", "Q5_K", "F32"]
    assert len(report["gguf_layers"]) > 2 and 3.9 < report["bits_per_weight"] <= 4
    assert_llama_cpp_agrees(omniq, llama_cpp, wide, tmp_path / "out.gguf")


@pytest.mark.parametrize(
    ("pattern", "tied", "floats"),
    [
        ("lm_head", False, ["output"]),
        ("embed_tokens", False, ["token_embd"]),
        ("re:.*(head|embed|down)", False, ["token_embd", "output"]),
        ("lm_head", True, ["token_embd"]),
    ],
)
def test_ignored_tables_stay_in_float(omniq, tmp_path, pattern, tied, floats):
    model = make_model(tmp_path / "model", "llama", tie_word_embeddings=tied)
    omniq.calibrate(model, tmp_path / "out.gguf", "--method", "rtn", "--ignore", pattern)
    types = types_in(tmp_path / "out.gguf")
    assert [name for name in ("token_embd", "output") if types.get(f"{name}.weight") == "F32"] == floats


@pytest.mark.parametrize(
    ("name", "formats"),
    [("q4_k", "compressed-tensors or gptq or awq or dense"), ("q6_k", "compressed-tensors or dense")],
)
def test_a_refusal_names_the_formats_that_work(omniq, tmp_path, name, formats):
    model = make_layout(tmp_path / "model", "opt")
    done = omniq.run("calibrate", model, "--dry-run", "--gguf-type", name)
    assert f"use --format {formats} with --wbits {name[1]}, and drop any --gguf-type" in done.stderr
    for other in formats.split(" or "):
        omniq.calibrate(model, tmp_path / "out", "--dry-run", "--format", other, "--wbits", name[1])


@pytest.mark.parametrize("licence", ["license: other # ours", "license:\n- 'other'\n- mit", "license: [other, mit]"])
def test_the_file_names_its_source_and_licence(omniq, tmp_path, licence):
    model = make_model(tmp_path / "models--acme--Phi-3-as-Llama/snapshots" / ("a" * 40), "llama")
    (model / "README.md").write_text(f'---\n{licence}\nlanguage: en\nlicense_name: "mine"\n---\n')
    omniq.calibrate(model, tmp_path / "direct.gguf", "--method", "rtn")
    omniq.calibrate(model, tmp_path / "packed", "--method", "rtn")
    omniq.result("export", tmp_path / "packed", "-o", tmp_path / "exported.gguf")
    expected = {
        "name": "Phi 3-as-Llama",
        "license": "other",
        "license.name": "mine",
        "base_model.count": 1,
        "base_model.0.name": "Phi-3-as-Llama",
        "base_model.0.organization": "acme",
        "base_model.0.repo_url": "https://huggingface.co/acme/Phi-3-as-Llama",
    }
    for name in ("direct.gguf", "exported.gguf"):
        fields = gguf.GGUFReader(tmp_path / name).fields
        assert {key: fields[f"general.{key}"].contents() for key in expected} == expected


@pytest.mark.parametrize(("name", "written"), [("tuned", "tuned (phi3)"), ("Phi-3-mini", "Phi-3-mini")])
def test_a_phi3_is_named_so_that_llama_cpp_knows_it(omniq, tmp_path, name, written):
    model = make_model(tmp_path / name, "phi3")
    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", "<|endoftext|>"])
    tokenizer.save(str(model / "tokenizer.json"))
    omniq.calibrate(model, tmp_path / "out.gguf", "--method", "rtn")
    assert gguf.GGUFReader(tmp_path / "out.gguf").fields["general.name"].contents() == written


def test_sections_that_a_head_cannot_hold_are_cut(omniq, llama_cpp, tmp_path):
    """An MLX config has none, so an export falls back on those of the published models."""
    model = calm(make_layout(tmp_path / "model", "qwen2.5 vl"))
    omniq.calibrate(model, tmp_path / "mlx", "--method", "rtn", "--format", "mlx", "--symmetric", "--group-size", 32)
    omniq.result("export", tmp_path / "mlx", "-o", tmp_path / "out.gguf")
    assert_llama_cpp_agrees(omniq, llama_cpp, model, tmp_path / "out.gguf")


@pytest.mark.parametrize(("name", "run"), [("q4_0", 32), ("q4_1", 32), ("q2_k", 256), ("q3_k", 256), ("iq4_xs", 256)])
def test_polishing_moves_the_scales_that_the_file_stores(omniq, wide, tmp_path, name, run):
    """The codes stay, so each block of ggml's is the earlier one times a factor, but for the last digit of an f16."""
    flags = ["--gguf-type", name, "--effort", "quick", "--no-let", "--rounding-steps", 0, "--polish-steps"]
    np.save(tmp_path / "same.npy", np.load(wide / "tokens.npy")[:1].repeat(8, 0))  # so that polishing is sure to win
    decoded = []
    for steps in 0, 24:
        file = tmp_path / f"{steps}.gguf"
        report = omniq.result("calibrate", wide, "-o", file, "--calib", tmp_path / "same.npy", *flags, steps)
        [tensor] = [t for t in gguf.GGUFReader(file).tensors if t.name == "blk.0.ffn_up.weight"]
        decoded.append(gguf.dequantize(tensor.data, tensor.tensor_type).reshape(-1, run))
    before, after = decoded
    factors = (before * after).sum(1, keepdims=True) / (before**2).sum(1, keepdims=True)
    assert report["whole_model"]["kept"] == "polished" and factors.std() > 5e-4
    assert (abs(after - factors * before) <= 3e-3 * abs(before).max(1, keepdims=True)).all()
