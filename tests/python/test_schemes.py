"""--scheme and --kv-cache, against compressed-tensors' own arithmetic and transformers."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme, fake_quantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from pytest import approx
from reference_models import edit_config, load, make_layout, make_model, scores
from safetensors.torch import load_file, save_file
from test_gguf import BRIEF, calm
from transformers import DynamicCache

INTEGERS = ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "W4A8"]
FLOATS = ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "NVFP4A16", "MXFP4", "MXFP4A16"]
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
UP = "model.layers.1.mlp.up_proj."


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return calm(make_model(tmp_path_factory.mktemp("model"), "llama", **SIZES))


def tensors_of(directory):
    return load_file(directory / "model.safetensors")


def written_scheme(output):
    config = json.loads((output / "config.json").read_text())["quantization_config"]
    return QuantizationScheme.model_validate(config["config_groups"]["group_0"])


def decoded(output, stem):
    scheme = written_scheme(output)
    own = {key.removeprefix(stem): value for key, value in tensors_of(output).items() if key.startswith(stem)}
    return BaseCompressor.get_value_from_registry(scheme.format).decompress(own, scheme)["weight"].float()


def load_in_f32(output):
    """compressed-tensors decodes FP4 to bf16, in which ours is exact."""
    loaded = load(output)
    loaded.hf_quantizer.compressor.decompress_model(loaded)
    return torch.nn.Module.float(loaded)


def assert_transformers_agrees(omniq, model, output):
    """Where activations are rounded, a last digit can flip one, and then only the statistics agree."""
    ours = omniq.result("eval", output, "--reference", model, "--text", model / "tokens.npy")
    theirs = scores(load_in_f32(output), model / "tokens.npy", load(model))
    noise = 4 * (2 * ours["kl"] / ours["tokens"]) ** 0.5 if ours["abits"] == 4 else 0
    assert ours["perplexity"] == approx(theirs["perplexity"], rel=5e-3 + noise)
    assert ours["kl"] == approx(theirs["kl"], rel=0.1)
    return ours["kl"]


@pytest.mark.parametrize("name", INTEGERS + FLOATS)
def test_each_name_means_what_it_does_to_compressed_tensors(omniq, model, tmp_path, name):
    report = omniq.calibrate(model, tmp_path / "out", "--scheme", name.lower(), "--method", "rtn")
    ours, theirs = written_scheme(tmp_path / "out"), preset_name_to_scheme(name, ["Linear"])
    keys = {"num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic", "scale_dtype"}
    for own, other in (ours.weights, theirs.weights), (ours.input_activations, theirs.input_activations):
        assert (own and own.model_dump(include=keys)) == (other and other.model_dump(include=keys))
    assert report["scheme"] == name and set(report["load"]) == {"transformers", "vLLM"}
    assert assert_transformers_agrees(omniq, model, tmp_path / "out") > 0


@pytest.mark.parametrize("name", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16", "MXFP4A16"])
def test_plain_rounding_is_theirs_and_decodes_to_the_same_bits(omniq, model, tmp_path, name):
    source, output = shutil.copytree(model, tmp_path / "source"), tmp_path / "out"
    weights = tensors_of(source)
    weights[UP + "weight"][0] = 0
    weights[UP + "weight"][1, :128] *= 1e-7
    weights[UP + "weight"][2, 5] = 40
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    omniq.calibrate(source, output, "--scheme", name, "--method", "rtn")
    stored, args, original = tensors_of(output), written_scheme(output).weights, weights[UP + "weight"]
    assert all(value.float().isfinite().all() for value in stored.values())

    # They choose outer scales that are no powers of two, so they get ours.
    scales, outer = stored[UP + "weight_scale"], stored.get(UP + "weight_global_scale")
    if name not in ("FP8", "FP8_BLOCK"):
        groups = original.unflatten(1, (scales.shape[1], -1))
        scales, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), args, outer)
    ours, theirs = decoded(output, UP), fake_quantize(original, scales, None, args, global_scale=outer)
    subnormal = 2**-9 * {"FP8": 0.125, "FP8_BLOCK": 0.125, "NVFP4A16": 0}.get(name, 0)
    assert (ours - theirs)[3:].abs().max() <= subnormal
    assert not ours[0].any() and ours[1, :128].abs().max() < 1e-6 and ours[2, 5] == approx(40, rel=0.2)

    stems = [key.removesuffix("weight_scale") for key in stored if key.endswith("weight_scale")]
    save_file(weights | {stem + "weight": decoded(output, stem) for stem in stems}, source / "model.safetensors")
    config = json.loads((output / "config.json").read_text())["quantization_config"]
    config["config_groups"]["group_0"]["input_activations"] = None
    edit_config(output, quantization_config=config)
    packed, plain = (omniq.result("eval", path, "--text", model / "tokens.npy") for path in (output, source))
    assert packed["perplexity"] == plain["perplexity"]


@pytest.mark.parametrize("name", ["NVFP4", "NVFP4A16", "MXFP4", "MXFP4A16", "FP8"])
def test_calibration_beats_plain_rounding_in_every_block(omniq, model, tmp_path, name):
    report = omniq.calibrate(model, tmp_path / "out", "--scheme", name, "--method", "best", "--let", *BRIEF)
    assert all(block["loss"] <= block["rtn_loss"] for block in report["blocks"])
    assert name == "FP8" or report["blocks"][0]["loss"] < 0.95 * report["blocks"][0]["rtn_loss"]
    assert_transformers_agrees(omniq, model, tmp_path / "out")


@pytest.mark.parametrize(
    ("layout", "joined"),
    [
        ("mixtral", ["self_attn.[qkv]_proj", r"experts.\d.w[13]"]),
        ("deepseek v3", ["q_a_proj|kv_a_proj_with_mqa", "shared_experts.(gate|up)_proj"]),
        ("qwen3.5 text", ["in_proj_(qkv|z)", "mlp.(gate|up)_proj"]),
    ],
)
@pytest.mark.parametrize("name", ["NVFP4", "FP8"])
def test_layers_that_vllm_joins_share_their_outer_scales(omniq, tmp_path, layout, joined, name):
    source = make_layout(tmp_path / "model", layout)
    weights = tensors_of(source)
    for key in weights:
        weights[key] *= 8 if re.search(r"(q_proj|q_a_proj|gate_proj|w1|in_proj_z)\.weight", key) else 1
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    omniq.calibrate(source, tmp_path / "out", "--scheme", name, "--method", "rtn")
    stored, block = tensors_of(tmp_path / "out"), 0 if "qwen" in layout else 1
    for pattern in joined:
        for ending in ("weight", "input"):
            wanted = rf"layers.{block}.*({pattern}).{ending}{'_global' * (name == 'NVFP4')}_scale"
            scales = [float(value) for key, value in stored.items() if re.search(wanted, key)]
            assert len(scales) > 1 and len(set(scales)) == 1 and scales[0] > 0, wanted


def test_static_scales_are_the_peaks_of_the_finished_model(omniq, model, tmp_path):
    """Every window is the same, so that it does not matter which are held out."""
    window, output = np.load(model / "tokens.npy")[:1], tmp_path / "out"
    np.save(tmp_path / "same.npy", window.repeat(8, 0))
    flags = ["--scheme", "FP8", "--kv-cache", "fp8", "--method", "best", "--let", "--alpha", 0.8, *BRIEF]
    report = omniq.result("calibrate", model, "-o", output, "--calib", tmp_path / "same.npy", *flags)
    assert report["kv_cache"] == "fp8" and "activation scales" in [stage["name"] for stage in report["stages"]]
    stored, plain, peaks = tensors_of(output), load(model), {}
    stems = [key.removesuffix("weight_scale") for key in stored if key.endswith("weight_scale")]
    floats = stored | {stem + "weight": decoded(output, stem) for stem in stems}
    plain.load_state_dict({key: floats[key] for key in plain.state_dict()})
    for stem in stems:
        plain.get_submodule(stem[:-1]).register_forward_pre_hook(
            lambda _, x, stem=stem: peaks.update({stem + "input_scale": x[0].abs().max()})
        )
    with torch.no_grad():
        cache = plain(torch.from_numpy(window), past_key_values=DynamicCache()).past_key_values
    for index, layer in enumerate(cache.layers):
        peaks[f"model.layers.{index}.self_attn.k_scale"] = layer.keys.abs().max()
        peaks[f"model.layers.{index}.self_attn.v_scale"] = layer.values.abs().max()
    assert len(peaks) == 18
    assert {key: 448 * float(stored[key]) for key in peaks} == approx({k: float(v) for k, v in peaks.items()}, rel=0.15)


def test_nvfp4_rounds_inputs_in_the_file_as_in_calibration(omniq, model, tmp_path):
    """A power of two moves only the exponents of the groups' scales."""
    omniq.calibrate(model, tmp_path / "out", "--scheme", "NVFP4", "--method", "rtn")
    scales = [x for key, x in tensors_of(tmp_path / "out").items() if key.endswith("input_global_scale")]
    assert len(scales) == 14 and all(x.frexp().mantissa == 0.5 for x in scales)


def test_the_cache_is_rounded_as_in_transformers(omniq, model, tmp_path):
    flags = ["--scheme", "W8A16", "--method", "rtn"]
    omniq.calibrate(model, tmp_path / "plain", *flags)
    omniq.calibrate(model, tmp_path / "out", *flags, "--kv-cache", "fp8")
    without = omniq.result("eval", tmp_path / "plain", "--reference", model, "--text", model / "tokens.npy")["kl"]
    assert assert_transformers_agrees(omniq, model, tmp_path / "out") > 2 * without


def test_fp8_is_plain_rounding_by_default_and_is_a_source_again(omniq, model, tmp_path):
    report = omniq.calibrate(model, tmp_path / "fp8", "--scheme", "FP8", "--kv-cache", "fp8")
    assert (report["method"], report["group_size"]) == ("rtn", "tensor")
    (tmp_path / "fp8/omniq-report.json").unlink()
    shutil.copy(model / "tokens.npy", tmp_path / "fp8")
    assert omniq.calibrate(tmp_path / "fp8", tmp_path / "out", "--method", "rtn")["abits"] == 16
    assert not [key for key in tensors_of(tmp_path / "out") if re.search("(input|[kv])_scale", key)]


@pytest.mark.parametrize(
    ("name", "tensor", "value", "message"),
    [
        ("NVFP4", "input_global_scale", None, "input_global_scale is missing"),
        ("FP8", "input_scale", 0, "not a positive scale"),
        ("NVFP4A16", "weight_global_scale", 0, "not finite"),
        ("MXFP4A16", "weight_scale", 255, "not finite"),
    ],
)
def test_damaged_scales_are_named(omniq, model, tmp_path, name, tensor, value, message):
    omniq.calibrate(model, tmp_path / "out", "--scheme", name, "--method", "rtn")
    stored = tensors_of(tmp_path / "out")
    if value is None:
        del stored[UP + tensor]
    else:
        stored[UP + tensor] = torch.full_like(stored[UP + tensor], value)
    save_file(stored, tmp_path / "out/model.safetensors")
    done = omniq.run("eval", tmp_path / "out", "--text", model / "tokens.npy")
    assert done.returncode == 2 and UP in done.stderr and message in done.stderr


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("llama", "--scheme NVFP5", "--scheme may be W4A16, "),
        ("llama", "--scheme NVFP4 --wbits 8", "--wbits contradicts --scheme NVFP4"),
        ("llama", "--scheme NVFP4 --abits 16", "--abits contradicts"),
        ("llama", "--scheme FP8 --group-size channel", "--group-size contradicts"),
        ("llama", "--scheme W4A16_ASYM --symmetric", "--symmetric contradicts"),
        ("llama", "--scheme MXFP4 --target-bits 4", "--target-bits contradicts"),
        ("llama", "--scheme FP8 --polish-steps 3", "add --method best"),
        ("llama", "--scheme FP8_BLOCK", "FP8_DYNAMIC takes any width"),
        ("llama", "--scheme MXFP4A16 --format mlx", "integers alone. Instead, use --format compressed-tensors"),
        ("llama", "--scheme MXFP4A16 --format gguf", "--gguf-type"),
        ("llama", "--scheme NVFP4 --format dense", "no place for activations"),
        ("llama", "--kv-cache fp8 --format gptq", "no place for --kv-cache"),
        ("llama", "--kv-cache int8", "--kv-cache must be fp8"),
        ("gpt2", "--scheme FP8_DYNAMIC", "is a Conv1D"),
        ("gpt2", "--kv-cache fp8", "Leave --kv-cache out"),
    ],
)
def test_what_cannot_be_had_is_refused(omniq, tmp_path, family, flags, message):
    source = omniq.tiny_model(tmp_path / "model", *[family] * (family != "llama"))
    done = omniq.run("calibrate", source, "--dry-run", "--calib", source / "tokens.npy", *flags.split())
    assert done.returncode == 2 and message in done.stderr, done.stderr


@pytest.mark.parametrize("name", ["NVFP4A16", "FP8_DYNAMIC"])
def test_float_codes_are_not_exported_as_integers(omniq, model, tmp_path, name):
    omniq.calibrate(model, tmp_path / "out", "--scheme", name, "--method", "rtn")
    done = omniq.run("export", tmp_path / "out", "-o", tmp_path / "other", "--format", "gptq")
    assert done.returncode == 2 and "only integers carry over" in done.stderr


def test_a_sweep_takes_schemes(omniq, model, tmp_path):
    flags = [model, "-o", tmp_path / "sweep", "--calib", model / "tokens.npy", "--effort", "quick"]
    flags += ["--scheme", "nvfp4a16,FP8_DYNAMIC", "--gguf-type", "iq4_nl"]
    results = omniq.result("sweep", *flags)
    points = {point["name"]: point["scheme"] for point in results["points"]}
    assert points == {"iq4_nl-best": None, "NVFP4A16-best": "NVFP4A16", "FP8_DYNAMIC-rtn": "FP8_DYNAMIC"}
    assert [point["name"] for point in results["baselines"]] == ["iq4_nl-rtn", "NVFP4A16-rtn"]
    assert all(point["reused"] for point in omniq.result("sweep", *flags)["points"])


@pytest.mark.parametrize("flags", ["--scheme NVFP4A16", "--scheme FP8 --kv-cache fp8", "--gguf-type iq4_xs"])
def test_the_emulated_gpu_rounds_as_the_cpu(omniq, card, tiny, tmp_path, flags):
    arguments = [*flags.split(), "--method", "rtn", "--compute-type", "f32"]
    on_cpu, on_gpu = (each.calibrate(tiny, tmp_path / each.device, *arguments) for each in (omniq, card()))
    assert on_gpu["eval"]["kl"] == approx(on_cpu["eval"]["kl"], rel=0.2 if "FP8" in flags else 1e-2)
