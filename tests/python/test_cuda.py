"""Whole runs on the CUDA back end, whose kernels the emulator executes on the CPU."""

import functools
import json
import math
import struct

import numpy as np
import pytest
from programs import weights
from pytest import approx
from reference_models import make_layout, make_model
from safetensors.torch import load_file, save_file

# Between them these run every kernel.
USUAL_LAYOUTS = ["opt post-norm", "falcon rw", "gemma2", "mistral3", "lfm2", "qwen3 next", "gemma4 moe text"]
USUAL_LAYOUTS += ["deepseek v3", "gpt-oss"]
BRIEF = ["--rounding-steps", 2, "--polish-steps", 2]


def score(omniq, model, output):
    return omniq.result("eval", output, "--reference", model, "--text", model / "tokens.npy")


def results(program, scorer, model, output, seed, *flags):
    """Each block's loss, then the KL on all windows."""
    schedule = ["--effort", "quick", "--let", "--batch-size", 4, "--epochs", 1, "--seed", seed]
    schedule += ["--rounding-steps", 8, "--polish-steps", 2]
    blocks = program.calibrate(model, output, "--overwrite", *schedule, *flags)["blocks"]
    assert all(block["steps"] == 23 and block["skipped_steps"] == 0 for block in blocks)
    return [*(block["loss"] for block in blocks), score(scorer, model, output)["kl"]]


@pytest.fixture(scope="module", params=[(), ("gpt2",)], ids=["llama", "gpt2"])
def model_and_results(request, omniq, tmp_path_factory):
    root = tmp_path_factory.mktemp("cpu")
    model = omniq.tiny_model(root / "model", *request.param)
    np.save(model / "tokens.npy", np.random.default_rng(0).integers(0, 96, (64, 24)))
    return model, functools.cache(lambda seed: results(omniq, omniq, model, root / "out", seed))


@pytest.mark.parametrize(
    ("compute_type", "seeds", "tolerance"),
    [
        pytest.param("f32", 16, 0.05, marks=pytest.mark.long),
        pytest.param("f16", 6, 0.15, marks=pytest.mark.long),
        ("bf16", 6, 0.15),
    ],
)
def test_a_calibration_agrees_with_the_cpu(omniq, card, tmp_path, model_and_results, compute_type, seeds, tolerance):
    """The last digit of a sum can flip a rounding and send training down another path, which in so small a model moves
    the result as a new seed would; so seeds are averaged. Shorter windows would spread them beyond the tolerance."""
    model, cpu_results = model_and_results
    on_cpu = [cpu_results(seed) for seed in range(seeds)]
    on_gpu = [results(card(), omniq, model, tmp_path / "out", s, "--compute-type", compute_type) for s in range(seeds)]
    assert np.mean(on_gpu, axis=0) == approx(np.mean(on_cpu, axis=0), rel=tolerance)


@pytest.mark.parametrize(("capability", "compute_type"), [(90, "bf16"), (80, "bf16"), (70, "f16"), (60, "f32")])
def test_the_compute_type_follows_the_card(card, tiny, tmp_path, capability, compute_type):
    report = card(capability=capability).calibrate(tiny, tmp_path / "out", "--epochs", 1, "--aug-loss", *BRIEF)
    assert (report["device"], report["compute_type"]) == ("cuda:0", compute_type)


@pytest.mark.parametrize(("compute_type", "tolerance"), [("f32", 1e-4), ("f16", 1e-2), ("bf16", 1e-2)])
def test_plain_rounding_gives_the_cpus_bytes_and_scores(omniq, card, tiny, tmp_path, compute_type, tolerance):
    on_cpu = omniq.calibrate(tiny, tmp_path / "cpu", "--method", "rtn")
    on_gpu = card().calibrate(tiny, tmp_path / "gpu", "--method", "rtn", "--compute-type", compute_type)
    assert weights(tmp_path / "gpu") == weights(tmp_path / "cpu")
    assert on_gpu["eval"]["perplexity"] == approx(on_cpu["eval"]["perplexity"], rel=tolerance)


def test_every_family_scores_as_on_the_cpu_and_calibrates(omniq, card, tmp_path, any_layout):
    model, output = make_layout(tmp_path / "model", any_layout), tmp_path / "out"
    np.save(model / "tokens.npy", np.load(model / "tokens.npy")[:4, :20])
    flags = ["--let", "--abits", 6, "--quantize-qkv", "--wbits", 3, "--epochs", 2, *BRIEF]
    blocks = card().calibrate(model, output, *flags)["blocks"]
    assert all(block["steps"] > 0 and block["skipped_steps"] == 0 for block in blocks)
    assert blocks[0]["loss"] < blocks[0]["rtn_loss"]
    arguments = [output, "--reference", model, "--text", model / "tokens.npy"]
    on_gpu, on_cpu = card().result("eval", *arguments, "--compute-type", "f32"), omniq.result("eval", *arguments)
    assert on_gpu["reference_perplexity"] == approx(on_cpu["reference_perplexity"], rel=1e-4)
    assert on_gpu["kl"] == approx(on_cpu["kl"], rel=0.05)


@pytest.mark.parametrize("name", ["q2_k", "q3_k", "q4_1"])
def test_gguf_grids_are_learned_as_on_the_cpu(omniq, card, tmp_path, name):
    model = make_model(tmp_path / "model", "llama", intermediate_size=256, num_hidden_layers=1)
    flags = ["--gguf-type", name, "--compute-type", "f32"]
    for program, output in ((omniq, "cpu"), (card(), "gpu")):
        program.calibrate(model, tmp_path / f"{output}-rtn.gguf", *flags, "--method", "rtn")
        program.calibrate(model, tmp_path / f"{output}.gguf", *flags, "--epochs", 1, "--no-let", *BRIEF)
    assert (tmp_path / "gpu-rtn.gguf").read_bytes() == (tmp_path / "cpu-rtn.gguf").read_bytes()
    on_gpu, on_cpu = (score(omniq, model, tmp_path / f"{output}.gguf")["kl"] for output in ("gpu", "cpu"))
    assert on_gpu == approx(on_cpu, rel=0.15)


def test_streams_move_to_the_host_when_they_do_not_fit_and_change_no_byte(card, tiny, tmp_path):
    np.save(tiny / "tokens.npy", np.random.default_rng(0).integers(0, 96, (160, 24)))  # streams of a megabyte each
    flags = ["--epochs", 1, "--batch-size", 4, "--compute-type", "f32", "--fisher-tokens", 0, *BRIEF]
    flags += ["--sampled-tokens", 0]  # a smaller card would sample none
    roomy = card(capability=80)
    plan = roomy.calibrate(tiny, tmp_path / "a", *flags, "--dry-run")
    assert plan["streams"] == "device"
    cramped = card(capability=80, memory_mib=4 + (plan["device_memory_bytes"] >> 20) - 2, order="descending")
    assert cramped.calibrate(tiny, tmp_path / "b", *flags, "--dry-run")["streams"] == "host"
    roomy.calibrate(tiny, tmp_path / "a", *flags)
    cramped.calibrate(tiny, tmp_path / "b", *flags)
    assert weights(tmp_path / "a") == weights(tmp_path / "b")


def test_many_short_windows_fit_the_workspace(omniq, card, tmp_path):
    model = make_model(tmp_path / "model", "gpt2", n_layer=1)
    np.save(model / "tokens.npy", np.random.default_rng(0).integers(0, 96, (80, 16)))
    assert card().calibrate(model, tmp_path / "out", "--batch-size", 2, *BRIEF)["blocks"][0]["second_order"]


def test_rounding_noise_in_the_fold_check_costs_let_but_not_the_run(card, tiny, tmp_path):
    tensors = load_file(tiny / "model.safetensors")
    sharp = {name: 30 * value for name, value in tensors.items() if "q_proj" in name or "k_proj" in name}
    save_file(tensors | sharp, tiny / "model.safetensors")
    np.save(tiny / "tokens.npy", np.random.default_rng(0).integers(0, 96, (4, 256)))
    flags = ["--calib", tiny / "tokens.npy", "--effort", "quick", "--let", "--alpha", 0.5, "--wbits", 2, "--json"]
    done = card().run("calibrate", tiny, "-o", tmp_path / "out", *flags)
    assert done.returncode == 0 and "block 0 does without LET" in done.stderr
    assert not json.loads(done.stdout)["blocks"][0]["let"]


def one_empty_block(directory, width, mlp_width, heads, kv_heads):
    """A one-block Llama whose weights are a hole in the file, with the paper's 128 windows of 2,048 tokens."""
    keys = width // heads * kv_heads
    block = {
        "input_layernorm": [width],
        "self_attn.q_proj": [width, width],
        "self_attn.k_proj": [keys, width],
        "self_attn.v_proj": [keys, width],
        "self_attn.o_proj": [width, width],
        "post_attention_layernorm": [width],
        "mlp.gate_proj": [mlp_width, width],
        "mlp.up_proj": [mlp_width, width],
        "mlp.down_proj": [width, mlp_width],
    }
    shapes = {"model.embed_tokens": [32000, width], "model.norm": [width], "lm_head": [32000, width]}
    header, end = {}, 0
    for name, shape in (shapes | {f"model.layers.0.{name}": shape for name, shape in block.items()}).items():
        start, end = end, end + 2 * math.prod(shape)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (directory / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)
    sizes = {"hidden_size": width, "intermediate_size": mlp_width, "num_attention_heads": heads}
    config = {"model_type": "llama", "num_hidden_layers": 1, "num_key_value_heads": kv_heads} | sizes
    (directory / "config.json").write_text(json.dumps(config))
    np.save(directory / "tokens.npy", np.zeros((128, 2048), np.int32))
    return directory


@pytest.mark.parametrize(
    ("shape", "gigabytes", "windows", "streams"),
    [
        ((4096, 11008, 32, 32), 12, 64, "host"),
        ((8192, 28672, 64, 8), 40, 32, "device"),  # all 128 windows would take 37 GB of the host's memory
    ],
    ids=["7b", "70b"],
)
def test_large_blocks_fit_modest_cards(card, tmp_path, shape, gigabytes, windows, streams):
    model = one_empty_block(tmp_path, *shape)
    usable = gigabytes * 10**9 - 10**9  # the driver keeps some
    best = ["--nsamples", windows, "--sampled-tokens", 0]  # these cards could not hold a whole model to sample from
    for flags in best, ["--method", "omniquant"]:
        arguments = [model, "--calib", model / "tokens.npy", "--dry-run", *flags]
        plan = card(memory_mib=usable >> 20).result("calibrate", *arguments)
        assert plan["device_memory_bytes"] < usable and plan["streams"] == streams

    done = card(memory_mib=1024).run("calibrate", model, "--calib", model / "tokens.npy", "--dry-run")
    assert done.returncode == 2
    assert all(word in done.stderr for word in ("cuda:0", "--batch-size", "--seqlen"))


def test_without_a_gpu_auto_says_why_and_cuda_exits_2(card, tiny, tmp_path):
    arguments = [tiny, "-o", tmp_path / "out", "--calib", tiny / "tokens.npy", "--json"]
    refused = card("cuda", gpus=0).run("calibrate", *arguments)
    assert refused.returncode == 2 and not (tmp_path / "out").exists()
    reason = refused.stderr.strip().removeprefix("omniq-calibrate: --device cuda: ")
    fallen_back = card("auto", gpus=0).run("calibrate", *arguments)
    assert json.loads(fallen_back.stdout)["device"] == "cpu"
    assert sum(reason in line for line in fallen_back.stderr.splitlines()) == 1


def test_a_failing_kernel_exits_1_and_leaves_nothing(card, tiny, tmp_path):
    done = card(fault_at_launch=200).run("calibrate", tiny, "-o", tmp_path / "out", "--calib", tiny / "tokens.npy")
    assert done.returncode == 1 and "cuda:0" in done.stderr.splitlines()[-1]
    assert list(tmp_path.iterdir()) == [tiny]
