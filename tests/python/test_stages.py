"""Where a whole run's time goes, and how often it waits for a GPU."""

import json
import subprocess
import zlib

import numpy as np
import pytest
import torch
from programs import weights
from pytest import approx
from reference_models import make_model
from safetensors.torch import load_file, save_file

NO_STEPS = {"--epochs": 0, "--rounding-steps": 0, "--polish-steps": 0}
BLOCKS_AT_ONCE = ["--sampled-tokens", 0, "--fisher-tokens", 0]


def words(flags):
    return [word for pair in flags.items() for word in pair]


def shaped(build_dir, directory, shape, blocks, tokens):
    subprocess.run([build_dir / "bench/make-shaped-model", directory, shape, str(blocks), str(tokens)], check=True)
    return directory


def traffic(report, stage=None):
    stages = [each for each in report["stages"] if stage in (None, each["name"])]
    return np.array([sum(each[key] for each in stages) for key in ("device_waits", "bytes_to_device")])


def test_the_stages_add_up_to_the_run(omniq, tiny, tmp_path):
    report = omniq.calibrate(tiny, tmp_path / "out", "--rounding-steps", 2, "--polish-steps", 2)
    names = [stage["name"] for stage in report["stages"]]
    assert names[0] == "preparing" and names[-1] == "scoring" and len(set(names)) == len(names)
    assert {"Fisher information", "error feedback", "learned rounding", "polishing"} < set(names)
    assert sum(stage["seconds"] for stage in report["stages"]) == approx(report["seconds"], abs=1e-3)
    assert not any(stage[key] for stage in report["stages"] for key in stage if "device" in key)


def test_error_feedback_runs_no_layer_twice(omniq, build_dir, tmp_path):
    """Each window goes once through the original and once through the quantized block, and feeds four layers' sums."""
    model, width, mlp, length = shaped(build_dir, tmp_path / "model", "tiny", 2, 8), 64, 128, 8
    flags = [*words(NO_STEPS), *BLOCKS_AT_ONCE, "--no-let"]
    fewer, more = (
        sum(omniq.calibrate(model, tmp_path / str(windows), "--nsamples", windows, *flags)["product_flops"].values())
        for windows in (64, 79)  # which both hold four out
    )
    forward = 2 * (4 * width**2 + 3 * width * mlp) + 4 * length * width
    sums = 3 * width**2 + mlp**2 + 2 * (3 * width**2 + width * mlp)
    assert 0.9 < (more - fewer) / (2 * 15 * length) / (2 * forward + sums) <= 1


@pytest.mark.parametrize("shape", ["tiny", "tiny-moe"])
@pytest.mark.parametrize("stage", NO_STEPS)
def test_one_more_step_hardly_waits_and_uploads_no_weights(card, build_dir, tmp_path, shape, stage):
    model = shaped(build_dir, tmp_path / "model", shape, 3, 4)
    flags = ["--overwrite", "--nsamples", 8, "--batch-size", 1]
    (one, before), (two, after) = (
        (traffic(report), report["training"])
        for count in (1, 2)
        for report in [card().calibrate(model, tmp_path / "out", *flags, *words(NO_STEPS | {stage: count}))]
    )
    steps = {
        "--epochs": 3 * (after["lwc_let_steps"] - before["lwc_let_steps"]),
        "--rounding-steps": 3,
        "--polish-steps": 1,
    }[stage]
    assert one[1] > (model / "model.safetensors").stat().st_size / 2
    assert ((two - one) / steps <= [4, 256]).all()


def test_error_feedback_waits_no_more_for_more_panels_or_experts(card, tmp_path):
    waits = set()
    for experts, group_size in [(2, 32), (8, 32), (8, 8)]:
        sizes = {"num_local_experts": experts, "num_hidden_layers": 1, "intermediate_size": 64}
        model = make_model(tmp_path / str(experts), "mixtral", **sizes)
        flags = ["--overwrite", "--group-size", group_size, "--nsamples", 4, *words(NO_STEPS)]
        waits.add(traffic(card().calibrate(model, tmp_path / "out", *flags), "error feedback")[0])
    assert len(waits) == 1 and waits.pop() > 0


def test_polishing_gives_the_same_bytes_from_every_tier(card, build_dir, tmp_path):
    model = shaped(build_dir, tmp_path / "model", "tiny", 40, 4)
    flags = ["--nsamples", 4, "--no-second-order", "--no-let", *words(NO_STEPS | {"--polish-steps": 2})]
    flags += ["--batch-size", 3, "--compute-type", "f32", "--sampled-tokens", 0]
    roomy, cramped = card(capability=80), card(capability=80, memory_mib=6)
    with_pinned = cramped.calibrate(model, tmp_path / "host", *flags, "--dry-run")["peak_memory_bytes"]
    device, host, disk = (
        traffic(program.calibrate(model, tmp_path / name, *flags, *more), "polishing")
        for program, name, more in [
            (roomy, "device", []),
            (cramped, "host", []),
            (cramped, "disk", ["--max-memory", with_pinned - 1000]),
        ]
    )
    assert host[0] == device[0] < disk[0] and min(host[1], disk[1]) > 100 * device[1]
    assert weights(tmp_path / "device") == weights(tmp_path / "host") == weights(tmp_path / "disk")


def test_a_block_that_cannot_be_saved_in_the_background_fails_the_run(card, tiny, tmp_path):
    (tmp_path / ".out.omniq-staging/progress/draft").mkdir(parents=True)
    done = card().run("calibrate", tiny, "-o", tmp_path / "out", "--calib", tiny / "tokens.npy", *words(NO_STEPS))
    assert done.returncode == 1 and "draft" in done.stderr and not (tmp_path / "out").exists()


def test_a_run_that_a_gpu_fault_ends_resumes_to_the_same_bytes(card, build_dir, tmp_path):
    model = shaped(build_dir, tmp_path / "model", "tiny", 4, 4)
    flags = ["--nsamples", 8, *words(NO_STEPS)]
    arguments = [model, "-o", tmp_path / "out", "--calib", model / "tokens.npy", *flags]
    failed = card(fault_at_launch=2000).run("calibrate", *arguments)
    assert failed.returncode == 1 and "the same command resumes" in failed.stderr
    assert 0 < card().result("calibrate", *arguments)["resumed_blocks"] < 4
    card().calibrate(model, tmp_path / "unbroken", *flags)
    assert weights(tmp_path / "out") == weights(tmp_path / "unbroken")


@pytest.mark.parametrize("shape", ["tiny", "tiny-moe"])
def test_a_timeline_takes_every_stage_and_the_usual_path(card, build_dir, tmp_path, shape):
    model = shaped(build_dir, tmp_path / "model", shape, 2, 16)
    timeline = card(timeline=tmp_path / "totals.json")
    report = timeline.calibrate(model, tmp_path / "out", "--rounding-steps", 4, "--polish-steps", 2)
    totals = json.loads((tmp_path / "totals.json").read_text())
    assert all(block["let"] and block["second_order"] and block["rounding"] for block in report["blocks"])
    assert report["whole_model"]["kept"] == "polished" and "computes nothing" in report["device_description"]
    assert 0 < totals["busy_seconds"] < totals["seconds"] and totals["seconds"] >= 5e-6 * totals["launches"]


def test_threads_check_a_large_tensor_in_pieces(omniq, tmp_path):
    model = make_model(tmp_path / "model", "llama", vocab_size=9001)
    tensors = dict(sorted(load_file(model / "model.safetensors").items()))
    expected = zlib.crc32(b"".join(tensor.view(torch.uint8).numpy().tobytes() for tensor in tensors.values()))
    assert omniq.calibrate(model, tmp_path / "out", "--dry-run", "--threads", 3)["model_crc32"] == expected
    tensors["model.embed_tokens.weight"].view(-1)[[300_000, 570_000]] = torch.nan
    save_file(tensors, model / "model.safetensors")
    done = omniq.run("calibrate", model, "--calib", model / "tokens.npy", "--dry-run", "--threads", 3)
    assert done.returncode == 2 and "a NaN at element 300000" in done.stderr


def test_a_larger_card_is_never_refused_and_a_small_one_says_what_it_changes(card, build_dir, tmp_path):
    model = shaped(build_dir, tmp_path / "model", "tiny", 1, 32)
    flags = [model, "--calib", model / "tokens.npy", "--batch-size", 1, "--compute-type", "f32", *words(NO_STEPS)]
    accepted = [
        card(capability=80, memory_mib=memory).run("calibrate", *flags, "--dry-run").returncode == 0
        for memory in range(4, 40, 2)
    ]
    assert accepted == sorted(accepted) and accepted[2] and not accepted[0]
    small, large = (
        card(capability=80, memory_mib=memory).result(
            "calibrate", *flags, "--nsamples", 48, "-o", tmp_path / str(memory)
        )
        for memory in (8, 80)
    )
    assert [any("has room for only" in note for note in run["notes"]) for run in (small, large)] == [True, False]
    assert small["blocks"][0]["loss"] == approx(large["blocks"][0]["loss"], rel=0.1)


def with_a_long_check(build_dir, directory, last_value):
    """The tensor that is checked last is a hole of 1 GB, which lasts for some blocks of a timeline."""
    model = shaped(build_dir, directory, "tiny", 60, 4)
    data = (model / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header, end, size = json.loads(data[8:start]), len(data) - start, 2**30
    header["z.weight"] = {"dtype": "F32", "shape": [size // 4], "data_offsets": [end, end + size]}
    text = json.dumps(header).encode()
    with (model / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text + data[start:])
        file.seek(size - 4, 1)
        file.write(np.float32(last_value).tobytes())
    return [model, "--calib", model / "tokens.npy", "--nsamples", 4, "--format", "mlx", *words(NO_STEPS)]


def test_a_nan_that_is_found_while_a_gpu_works_leaves_nothing(card, build_dir, tmp_path):
    flags = with_a_long_check(build_dir, tmp_path / "model", np.nan)
    done = card(timeline="/dev/null").run("calibrate", *flags, "-o", tmp_path / "out")
    assert done.returncode == 2 and "z.weight has a NaN" in done.stderr
    assert list(tmp_path.iterdir()) == [tmp_path / "model"]


def test_blocks_that_are_saved_during_the_check_resume(card, build_dir, tmp_path):
    flags = [*with_a_long_check(build_dir, tmp_path / "model", 1), *BLOCKS_AT_ONCE, "-o", tmp_path / "out"]
    assert card(fault_at_launch=600).run("calibrate", *flags).returncode == 1
    saved = len(list(tmp_path.glob(".out.omniq-staging/progress/block-*")))
    assert card(timeline="/dev/null").result("calibrate", *flags)["resumed_blocks"] == saved > 0
