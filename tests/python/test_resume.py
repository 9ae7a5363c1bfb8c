"""Runs that are interrupted go on where they stopped, and end with the same bytes."""

import json
import random
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from programs import weights
from reference_models import edit_config, make_model
from safetensors.torch import load_file, save_file

FIXTURES = Path(__file__).parents[1] / "fixtures"
FLAGS = ["--wbits", 3, "--batch-size", 2, "--rounding-steps", 30]


@pytest.fixture
def model(tmp_path):
    return make_model(tmp_path / "model", "llama", num_hidden_layers=4)


def command(omniq, model, output, *flags):
    return omniq.command("calibrate", model, "-o", output, "--calib", model / "tokens.npy", *FLAGS, *flags)


def run(omniq, model, output, *flags, **options):
    words = command(omniq, model, output, "--json", *flags)
    return subprocess.run(words, capture_output=True, text=True, env=omniq.environment, **options)


def progress(output):
    return output.with_name(f".{output.name}.omniq-staging") / "progress"


def interrupt(omniq, model, output, *flags, block=1, number=signal.SIGKILL):
    words = command(omniq, model, output, *flags)
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, env=omniq.environment) as process:
        next(line for line in process.stderr if line.startswith(f"block {block}:"))
        process.send_signal(number)
        process.stderr.read()
    assert not output.exists()
    return process.returncode


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_same_command_resumes(omniq, model, tmp_path, number):
    whole = omniq.calibrate(model, tmp_path / "whole", *FLAGS)
    assert interrupt(omniq, model, tmp_path / "out", number=number) in (128 + number, -signal.SIGKILL)
    done = run(omniq, model, tmp_path / "out")
    report = json.loads(done.stdout)
    assert "resuming" in done.stderr and "block 0:" not in done.stderr and report["resumed_blocks"] >= 2
    assert weights(tmp_path / "out") == weights(tmp_path / "whole")
    assert [block["loss"] for block in report["blocks"]] == [block["loss"] for block in whole["blocks"]]
    assert (report["whole_model"], report["eval"]) == (whole["whole_model"], whole["eval"])
    assert {path.name for path in tmp_path.iterdir()} == {"model", "whole", "out"}


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", ["--wbits", 3, "--threads", 2]),
        ("mixtral", ["--target-bits", 3.9]),
        ("gpt2", ["--wbits", 4, "--abits", 4, "--aug-loss"]),
        pytest.param("llama", ["--scheme", "NVFP4", "--kv-cache", "fp8"], marks=pytest.mark.long),
    ],
)
def test_kills_at_random_moments_change_no_byte(omniq, tmp_path, family, flags):
    model = make_model(tmp_path / "model", family, num_hidden_layers=3, n_layer=3)
    flags = ["--calib", model / "tokens.npy", "--batch-size", 2, "--overwrite", *flags]
    seconds = omniq.result("calibrate", model, "-o", tmp_path / "whole", *flags)["seconds"]
    words, generator, kills = omniq.command("calibrate", model, "-o", tmp_path / "out", *flags), random.Random(0), 0
    while kills < 15:
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        for patience in np.geomspace(0.6, 1000, 80):
            try:
                limit = generator.uniform(0, patience) * seconds
                subprocess.run(words, capture_output=True, check=True, env=omniq.environment, timeout=limit)
                break
            except subprocess.TimeoutExpired:
                kills += 1
                assert weights(tmp_path / "out") in (b"", weights(tmp_path / "whole"))
        assert weights(tmp_path / "out") == weights(tmp_path / "whole")


def change_a_weight(model):
    tensors = load_file(model / "model.safetensors")
    tensors["model.layers.3.mlp.up_proj.weight"][0, 0] += 1
    save_file(tensors, model / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "flags", "named"),
    [
        (change_a_weight, [], "another model"),
        (lambda model: edit_config(model, rms_norm_eps=1e-3), [], "another config.json"),
        (lambda model: np.save(model / "tokens.npy", np.load(model / "tokens.npy")[::-1]), [], "calibration text"),
        (None, ["--wbits", 4], "another --wbits (3, against 4 here)"),
        (None, ["--seed", 5], "--seed"),
        (None, ["--compute-type", "f32"], "--compute-type"),
        (None, ["--lwc-lr", 0.03], "--lwc-lr"),
        (None, ["--layer-bits", "down_proj=8"], "--layer-bits"),
    ],
)
def test_a_change_is_named_and_never_mixed_in(omniq, model, tmp_path, change, flags, named):
    output = tmp_path / "out"
    interrupt(omniq, model, output, block=0)
    saved = (progress(output) / "block-0").read_bytes()
    if change:
        change(model)
    for refused in (run(omniq, model, output, *flags), run(omniq, model, output, *flags, "--dry-run")):
        assert refused.returncode == 2 and named in refused.stderr and "--overwrite" in refused.stderr
    assert (progress(output) / "block-0").read_bytes() == saved
    afresh = run(omniq, model, output, *flags, "--overwrite")
    assert named in afresh.stderr and json.loads(afresh.stdout)["resumed_blocks"] == 0
    omniq.calibrate(model, tmp_path / "whole", *FLAGS, *flags)
    assert weights(output) == weights(tmp_path / "whole")


def flip(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


@pytest.mark.parametrize(
    ("name", "damage", "recomputed"),
    [
        ("block-0", lambda data: flip(data, 5000), "0"),
        ("block-1", lambda data: flip(data, len(data) - 9), "1"),
        ("block-1", lambda data: flip(data, 17), "1"),
        ("block-0", lambda data: data[: len(data) // 2], "0"),
        ("block-0", lambda data: b"", "0"),
        ("run.json", lambda data: data[:40], ""),
        ("run.json", lambda data: data.replace(b"best", b"bust"), ""),
    ],
)
def test_only_what_is_damaged_is_computed_again(omniq, model, tmp_path, name, damage, recomputed):
    output = tmp_path / "out"
    omniq.calibrate(model, tmp_path / "whole", *FLAGS)
    interrupt(omniq, model, output)
    (progress(output) / name).write_bytes(damage((progress(output) / name).read_bytes()))
    done = run(omniq, model, output)
    assert "".join(index for index in "01" if f"block {index}: loss" in done.stderr) == recomputed
    assert ("computed again" in done.stderr) == bool(recomputed)
    assert weights(output) == weights(tmp_path / "whole")


def test_a_failed_write_keeps_the_finished_blocks(omniq, model, tmp_path):
    output, flags = tmp_path / "out", ["--format", "dense", "--polish-steps", 0]
    size = omniq.calibrate(model, tmp_path / "whole", *FLAGS, *flags)["bytes"]
    done = run(
        omniq, model, output, *flags, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size - 9,) * 2)
    )
    assert done.returncode == 1 and "File too large" in done.stderr and "resumes" in done.stderr
    assert not output.exists() and [path.name for path in progress(output).parent.iterdir()] == ["progress"]
    assert json.loads(run(omniq, model, output, *flags).stdout)["resumed_blocks"] == 4
    assert weights(output) == weights(tmp_path / "whole")


def test_a_disk_that_fills_up_says_so(omniq, model, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small disk takes root")
    try:
        words = command(omniq, model, disk / "out", "--rounding-steps", 200)
        with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, env=omniq.environment) as process:
            next(line for line in process.stderr if line.startswith("block 0:"))
            subprocess.run(["dd", "if=/dev/zero", f"of={disk}/ballast", "bs=4k"], capture_output=True)
            assert "No space left on device" in process.stderr.read()
        assert process.returncode == 1 and not (disk / "out").exists()
        (disk / "ballast").unlink()
        assert json.loads(run(omniq, model, disk / "out", "--rounding-steps", 200).stdout)["resumed_blocks"] >= 1
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_two_runs_cannot_write_one_output(omniq, model, tmp_path):
    with subprocess.Popen(command(omniq, model, tmp_path / "out", "--epochs", 10**6), stderr=subprocess.PIPE) as first:
        next(line for line in first.stderr if b"calibrating on" in line)
        second = run(omniq, model, tmp_path / "out", "--overwrite")
        first.kill()
    assert second.returncode == 2 and "another run is writing" in second.stderr


POLISHING = ["--rounding-steps", 0, "--polish-steps", 200, "--sampled-tokens", 500, "--fresh-tokens", 9000]


def stop_polishing(omniq, model, output, last="block-3"):
    """Stands still for a while in each short run, so that a snapshot falls due however fast the machine is."""
    with subprocess.Popen(command(omniq, model, output, *POLISHING, "--quiet"), env=omniq.environment) as process:
        while not (progress(output) / "polishing" / last).exists() and process.poll() is None:
            time.sleep(0.01)
            if (progress(output) / last).exists():
                process.send_signal(signal.SIGSTOP)
                time.sleep(0.1)
                process.send_signal(signal.SIGCONT)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM


def test_polishing_goes_on_from_its_snapshot_or_starts_over(omniq, model, tmp_path):
    whole = omniq.calibrate(model, tmp_path / "whole", *FLAGS, *POLISHING)
    assert whole["whole_model"]["kept"] == "polished"
    stop_polishing(omniq, model, tmp_path / "sound")
    shutil.copytree(progress(tmp_path / "sound"), progress(tmp_path / "damaged"))
    file = progress(tmp_path / "damaged") / "polishing/block-2"
    file.write_bytes(file.read_bytes()[:-1])
    for name in ("sound", "damaged"):
        done = run(omniq, model, tmp_path / name, *POLISHING)
        assert ("polishing goes on" in done.stderr) == (name == "sound")
        assert json.loads(done.stdout)["whole_model"] == whole["whole_model"]
        assert weights(tmp_path / name) == weights(tmp_path / "whole")


def test_progress_of_version_1_still_resumes(omniq, tmp_path):
    shutil.copytree(FIXTURES / "progress-v1/progress", progress(tmp_path / "out"))
    report = omniq.calibrate(FIXTURES / "progress-v1/model", tmp_path / "out", "--wbits", 3, "--rounding-steps", 900)
    assert report["resumed_blocks"] == 1 and report["whole_model"]["kept"] != "rtn"


def test_a_snapshot_of_version_1_still_resumes(omniq, tmp_path):
    shutil.copytree(FIXTURES / "polishing-v1", progress(tmp_path / "out"))
    done = run(omniq, FIXTURES / "progress-v1/model", tmp_path / "out", *POLISHING)
    assert "polishing goes on" in done.stderr and json.loads(done.stdout)["whole_model"]["kept"] != "rtn"


def test_copying_other_weights_over_the_model_fails_the_run(omniq, model, tmp_path):
    file = model / "model.safetensors"
    save_file({name: -tensor for name, tensor in load_file(file).items()}, tmp_path / "other", {"format": "pt"})
    words = command(omniq, model, tmp_path / "out", "--json")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(words, **pipes, text=True, env=omniq.environment) as process:
        next(line for line in process.stderr if line.startswith("block 0:"))
        shutil.copyfile(tmp_path / "other", file)
        assert f"{file} changed" in process.stderr.read() and not process.stdout.read()
    assert process.returncode == 1 and not (tmp_path / "out").exists()
    assert "another model" in run(omniq, model, tmp_path / "out").stderr


def test_an_export_to_the_same_name_spares_the_saved_blocks(omniq, model, tmp_path):
    interrupt(omniq, model, tmp_path / "out")
    omniq.calibrate(model, tmp_path / "packed", "--method", "rtn")
    omniq.result("export", tmp_path / "packed", "-o", tmp_path / "out", "--format", "dense")
    assert json.loads(run(omniq, model, tmp_path / "out", "--overwrite").stdout)["resumed_blocks"] >= 2
    assert not progress(tmp_path / "out").parent.exists()
