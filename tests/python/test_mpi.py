"""Real mpirun jobs."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from programs import Omniq, weights
from pytest import approx
from reference_models import make_model
from safetensors.torch import load_file
from sweep_results import without_paths


@pytest.fixture
def ranks(omniq, build_dir):
    if not shutil.which("mpirun") or not (build_dir / "lib/ranks/omniq-mpi.so").exists():
        pytest.skip("Open MPI is not installed")

    class Job(Omniq):
        def __init__(self, count, device="cpu", environment=None):
            super().__init__(build_dir, device, environment)
            self.count = count

        def command(self, *arguments):
            # Waiting ranks would spin, and there are more of them than processors.
            launch = "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1"
            local = "--mca pml ob1 --mca btl self,vader --mca odls_base_sigkill_timeout 0"
            return [*launch.split(), *local.split(), "-np", str(self.count), *super().command(*arguments)]

    return Job


def with_windows(model, count):
    np.save(model / "tokens.npy", np.random.default_rng(0).integers(0, 96, (count, 24)))
    return model


def kl_of(omniq, model, output):
    return omniq.result("eval", output, "--reference", model, "--text", model / "unseen.npy")["kl"]


@pytest.mark.parametrize(
    ("count", "flags"),
    [(3, ["--wbits", 3]), (2, ["--method", "omniquant"]), (2, ["--target-bits", 4])]
    + [
        pytest.param(*case, marks=pytest.mark.long)
        for case in (
            (2, ["--wbits", 3]),
            (3, ["--method", "omniquant"]),
            (3, ["--target-bits", 4]),
            (2, ["--scheme", "NVFP4"]),
        )
    ],
    ids=str,
)
def test_ranks_do_as_well_as_one_process(omniq, ranks, tmp_path, count, flags):
    """121 windows train and 8 are held out, so neither count divides them all evenly."""
    model = with_windows(make_model(tmp_path / "model", "llama"), 129)
    np.save(model / "unseen.npy", np.random.default_rng(1).integers(0, 96, (200, 24)))
    alone = omniq.calibrate(model, tmp_path / "alone", *flags)
    shared = ranks(count).calibrate(model, tmp_path / "shared", *flags)
    assert (shared["ranks"], shared["calibration"]) == (count, alone["calibration"])
    assert shared["eval"]["reference_perplexity"] == approx(alone["eval"]["reference_perplexity"], rel=1e-5)
    assert kl_of(omniq, model, tmp_path / "shared") == approx(kl_of(omniq, model, tmp_path / "alone"), rel=0.1)


def test_summed_gradients_are_those_of_one_large_batch(omniq, ranks, tiny, tmp_path):
    """One step sees all 15 windows, in shares of 8 and 7."""
    flags = ["--method", "omniquant", "--let", "--alpha", 0.5, "--epochs", 3, "--wbits", 2, "--lwc-lr", 0.1]
    alone = omniq.calibrate(tiny, tmp_path / "alone", *flags, "--batch-size", 15)["blocks"][0]
    shared = ranks(2).calibrate(tiny, tmp_path / "shared", *flags, "--batch-size", 8)["blocks"][0]
    untrained = omniq.calibrate(tiny, tmp_path / "start", *flags[:5], "--epochs", 0, "--wbits", 2)["blocks"][0]
    assert shared["steps"] == alone["steps"] == 3
    assert shared["loss"] == approx(alone["loss"], rel=2e-3) and alone["loss"] < 0.98 * untrained["loss"]


def test_static_scales_come_from_the_windows_of_all_ranks(omniq, ranks, tiny, tmp_path):
    found = []
    for program, output in (omniq, tmp_path / "alone"), (ranks(3), tmp_path / "shared"):
        program.calibrate(tiny, output, "--scheme", "FP8", "--kv-cache", "fp8", "--method", "rtn")
        tensors = load_file(output / "model.safetensors")
        found.append({key: float(x) for key, x in tensors.items() if key.endswith("scale") and "weight" not in key})
    assert len(found[0]) == 18 and found[1] == approx(found[0], rel=0.02)


def test_an_expert_without_tokens_on_a_rank_and_a_rank_without_a_batch(omniq, ranks, tmp_path):
    model = make_model(tmp_path / "model", "qwen3_moe", num_experts=24, num_experts_per_tok=1)
    np.save(model / "tokens.npy", np.load(model / "tokens.npy")[:5, :12])
    flags = ["--wbits", 3, "--batch-size", 1, "--let", "--sampled-tokens", 0]  # each rank samples a text of its own
    alone = omniq.calibrate(model, tmp_path / "alone", *flags)
    shared = ranks(3).calibrate(model, tmp_path / "a", *flags)
    ranks(3).calibrate(model, tmp_path / "b", *flags)
    assert {0, 1} <= set(shared["blocks"][0]["expert_tokens"])
    assert [b["expert_tokens"] for b in shared["blocks"]] == [b["expert_tokens"] for b in alone["blocks"]]
    assert all(block["skipped_steps"] == 0 < block["steps"] for block in shared["blocks"])
    assert weights(tmp_path / "a") == weights(tmp_path / "b")


def test_each_rank_takes_a_card_of_its_own(ranks, build_dir, tiny, tmp_path):
    module = build_dir / "tests/cuda/omniq-cuda-emulated.so"
    flags = ["--calib", tiny / "tokens.npy", "--rounding-steps", 2, "--polish-steps", 2, "--json"]
    for cards, message in [(1, "rank 1: --device cuda: CUDA finds 1 GPU"), (2, "2 ranks share")]:
        job = ranks(2, "cuda", {"OMNIQ_CUDA_MODULE": str(module), "OMNIQ_EMULATED_GPUS": str(cards)})
        done = job.run("calibrate", tiny, "-o", tmp_path / "out", *flags)
        assert message in done.stderr
    assert all(block["loss"] < block["rtn_loss"] for block in json.loads(done.stdout)["blocks"])


def on_cards(ranks, build_dir, device="cuda", **variables):
    module = build_dir / "tests/cuda/omniq-cuda-emulated.so"
    return ranks(2, device, {"OMNIQ_CUDA_MODULE": str(module), "OMNIQ_EMULATED_GPUS": "2"} | variables)


def bytes_from_device(report):
    return sum(stage["bytes_from_device"] for stage in report["stages"])


def test_linked_cards_sum_by_themselves_to_the_hosts_bytes(ranks, build_dir, tiny, tmp_path):
    flags = ["--method", "omniquant", "--let", "--epochs", 2, "--batch-size", 2]
    linked = on_cards(ranks, build_dir).calibrate(tiny, tmp_path / "a", *flags)
    unlinked = on_cards(ranks, build_dir, OMNIQ_NCCL_LIBRARY="/nonexistent").calibrate(tiny, tmp_path / "b", *flags)
    assert linked["ranks"] == unlinked["ranks"] == 2 and bytes_from_device(linked) < bytes_from_device(unlinked)
    assert [any("through the host" in note for note in run["notes"]) for run in (linked, unlinked)] == [False, True]
    assert weights(tmp_path / "a") == weights(tmp_path / "b")


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_linked_cards_do_as_well_as_one(omniq, card, ranks, build_dir, tmp_path, family):
    model = with_windows(make_model(tmp_path / "model", family, num_hidden_layers=1), 49)
    np.save(model / "unseen.npy", np.random.default_rng(1).integers(0, 96, (200, 24)))
    flags = ["--wbits", 3, "--epochs", 0, "--batch-size", 4, "--polish-steps", 2]
    card().calibrate(model, tmp_path / "one", *flags, "--rounding-steps", 12)
    assert on_cards(ranks, build_dir).calibrate(model, tmp_path / "two", *flags, "--rounding-steps", 6)["ranks"] == 2
    assert kl_of(omniq, model, tmp_path / "two") == approx(kl_of(omniq, model, tmp_path / "one"), rel=0.15)


def test_cards_that_learn_rounding_apart_gain_together(ranks, build_dir, tiny, tmp_path):
    flags = ["--wbits", 2, "--no-lwc", "--no-let", "--no-second-order", "--rounding-steps", 16, "--polish-steps", 0]
    together = ranks(2).calibrate(tiny, tmp_path / "cpu", *flags, "--batch-size", 2)["blocks"][0]
    apart = on_cards(ranks, build_dir).calibrate(tiny, tmp_path / "gpu", *flags, "--batch-size", 2)["blocks"][0]
    assert apart["rounding"] and apart["loss"] < (together["loss"] + together["rtn_loss"]) / 2


@pytest.mark.parametrize(
    ("device", "variables", "reason"),
    [("cuda", {"OMNIQ_NCCL_LIBRARY": "/nonexistent"}, "NCCL is missing"), ("cuda:0", {}, "invalid usage")],
    ids=["no NCCL", "one card for both"],
)
def test_cards_that_cannot_be_linked_leave_the_work_to_one(
    card, ranks, build_dir, tiny, tmp_path, device, variables, reason
):
    flags = ["--epochs", 0, "--rounding-steps", 2, "--polish-steps", 2]
    report = on_cards(ranks, build_dir, device, **variables).calibrate(tiny, tmp_path / "job", *flags)
    assert report["ranks"] == 1 and any(reason in note and "works alone" in note for note in report["notes"])
    card().calibrate(tiny, tmp_path / "alone", *flags)
    assert weights(tmp_path / "job") == weights(tmp_path / "alone")


def test_a_fault_on_one_linked_card_ends_the_job(ranks, build_dir, tiny, tmp_path):
    job = on_cards(ranks, build_dir)
    arguments = ("calibrate", tiny, "-o", tmp_path / "out", "--calib", tiny / "tokens.npy")
    job.count = 1
    faulty = ["env", "OMNIQ_EMULATED_FAULT_AT_LAUNCH=400", *Omniq(build_dir, "cuda").command(*arguments)]
    words = [*job.command(*arguments), ":", "-np", "1", *faulty]
    done = subprocess.run(words, capture_output=True, text=True, env=job.environment, timeout=120)
    assert done.returncode == 1 and "rank 1: cuda:1 failed" in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"), [(["--wbit", 4], "did you mean"), (["--wbits", 9], "2 to 8"), (["--nsamples", 4], "4 ranks")]
)
def test_an_error_is_printed_once(ranks, tiny, tmp_path, flags, message):
    done = ranks(4).run("calibrate", tiny, "-o", tmp_path / "out", "--calib", tiny / "tokens.npy", *flags)
    assert done.returncode == 2 and done.stderr.count(message) == 1
    assert list(tmp_path.iterdir()) == [tiny]


def test_ranks_with_different_settings_are_refused(omniq, ranks, tiny, tmp_path):
    arguments = ("calibrate", tiny, "-o", tmp_path / "out", "--calib", tiny / "tokens.npy")
    words = [*ranks(1).command(*arguments), ":", "-np", "1", *omniq.command(*arguments, "--seed", 7)]
    done = subprocess.run(words, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and "another --seed" in done.stderr


def test_without_the_module_a_job_is_refused_and_not_run_twice(build_dir, tiny, tmp_path):
    program = Omniq(build_dir, environment={"OMPI_COMM_WORLD_SIZE": "2", "OMNIQ_MPI_MODULE": "/nonexistent"})
    done = program.run("calibrate", tiny, "-o", tmp_path / "out", "--calib", tiny / "tokens.npy")
    assert done.returncode == 2 and "MPI module" in done.stderr


def test_a_task_of_a_slurm_step_can_work_alone(build_dir, tiny, tmp_path):
    step = {"SLURM_STEP_NUM_TASKS": "4", "OMNIQ_MPI_MODULE": "/nonexistent"}
    program = Omniq(build_dir, environment=step)
    assert all(
        program.run("sweep", *flags).returncode == 0 for flags in (["--help"], ["--version"], ["--print", "man"])
    )
    assert "did you mean" in program.run("calibrate", "--wbit").stderr
    assert "OMNIQ_MPI=0" in program.run("calibrate", tiny).stderr
    assert Omniq(build_dir, environment=step | {"OMNIQ_MPI": "0"}).calibrate(tiny, tmp_path / "out")["ranks"] == 1


@pytest.mark.parametrize(("second_has", "threads"), [(2, "1 thread"), (1, "2 threads")])
def test_ranks_on_the_same_processors_divide_them(omniq, ranks, tiny, second_has, threads):
    processors = [str(number) for number in sorted(os.sched_getaffinity(0))[:2]]
    if len(processors) < 2:
        pytest.skip("there is one processor")
    program = omniq.command("calibrate", tiny, "--calib", tiny / "tokens.npy", "--dry-run", "--json")
    launch = ranks(1).command("calibrate")[: -len(omniq.command("calibrate"))]
    first, second = (["taskset", "-c", ",".join(processors[:count]), *program] for count in (2, second_has))
    environment = {name: value for name, value in omniq.environment.items() if name != "OMP_NUM_THREADS"}
    done = subprocess.run(
        [*launch, *first, ":", "-np", "1", *second], capture_output=True, text=True, timeout=120, env=environment
    )
    assert json.loads(done.stdout)["device_description"].endswith(threads)


def children(pid):
    return [int(word) for file in Path(f"/proc/{pid}/task").glob("*/children") for word in file.read_text().split()]


@pytest.mark.parametrize(
    ("count", "victim", "number"),
    [(2, 0, signal.SIGKILL), pytest.param(3, 2, signal.SIGKILL, marks=pytest.mark.long), (2, 1, signal.SIGTERM)],
)
def test_a_killed_rank_ends_the_job_which_then_resumes(ranks, tmp_path, count, victim, number):
    model, job = make_model(tmp_path / "model", "llama", num_hidden_layers=4), ranks(count)
    flags = ["--rounding-steps", 60]
    words = job.command("calibrate", model, "-o", tmp_path / "out", "--calib", model / "tokens.npy", *flags)
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, env=job.environment) as process:
        next(line for line in process.stderr if line.startswith("block 0:"))
        members = sorted(children(process.pid))
        os.kill(members[victim], number)
        assert process.wait(120) != 0
    assert not (tmp_path / "out").exists()
    assert job.calibrate(model, tmp_path / "out", *flags)["resumed_blocks"] >= 1
    job.calibrate(model, tmp_path / "whole", *flags)
    assert weights(tmp_path / "out") == weights(tmp_path / "whole")


@pytest.mark.parametrize("count", [2, 3])
def test_a_sweep_hands_points_to_ranks(omniq, ranks, tiny, tmp_path, count):
    flags = [tiny, "--wbits", "2,3,4,8", "--calib", tiny / "tokens.npy", "--text", tiny / "tokens.npy"]
    alone = omniq.result("sweep", *flags, "-o", tmp_path / "alone")
    shared = ranks(count).result("sweep", *flags, "-o", tmp_path / "shared")
    assert without_paths(shared) == without_paths(json.loads((tmp_path / "shared/results.json").read_text()))
    for kind in ("points", "baselines"):
        assert [point["kl"] for point in shared[kind]] == [point["kl"] for point in alone[kind]]
    assert all(
        weights(tmp_path / "shared" / p["path"]) == weights(tmp_path / "alone" / p["path"]) for p in alone["points"]
    )
    assert all(point["reused"] for point in ranks(count).result("sweep", *flags, "-o", tmp_path / "alone")["points"])


@pytest.mark.parametrize(
    "difference", ["model", "number of points", "--seed", "text to score on", "--dry-run", "kind of device"]
)
def test_a_sweep_refuses_ranks_that_differ(omniq, ranks, build_dir, tiny, tmp_path, difference):
    other = shutil.copytree(tiny, tmp_path / "other")
    if difference == "model":
        stored = weights(other)
        (other / "model.safetensors").write_bytes(stored[:-2] + bytes([stored[-2] ^ 1, stored[-1]]))
    more = {
        "number of points": ["--wbits", "3,4"],
        "--seed": ["--seed", 7],
        "text to score on": ["--eval-windows", 2],
        "--dry-run": ["--dry-run"],
        "kind of device": ["--device", "cuda:0"],
    }.get(difference, [])
    flags = [
        "-o",
        tmp_path / "out",
        "--calib",
        tiny / "tokens.npy",
        "--text",
        tiny / "tokens.npy",
        "--compute-type",
        "f32",
    ]
    words = [*ranks(1).command("sweep", tiny, *flags), ":", "-np", "1", *omniq.command("sweep", other, *flags, *more)]
    environment = omniq.environment | {"OMNIQ_CUDA_MODULE": str(build_dir / "tests/cuda/omniq-cuda-emulated.so")}
    done = subprocess.run(words, capture_output=True, text=True, timeout=120, env=environment)
    assert done.returncode == 2 and f"another {difference}" in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("methods", "victim"), [("rtn,best", 0), ("rtn,best", 1), ("omniquant,best", 1)])
def test_a_signal_to_one_rank_stops_a_sweep(ranks, tiny, tmp_path, methods, victim):
    """Rank 0's point would take hours. With rtn, rank 1 has nothing left to do."""
    job = ranks(2)
    flags = ["--method", methods, "--rounding-steps", 1000000, "--epochs", 20000, "--calib", tiny / "tokens.npy"]
    words = job.command("sweep", tiny, "-o", tmp_path / "out", *flags)
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, env=job.environment) as process:
        try:
            next(line for line in process.stderr if "to compute" in line)
            while "rtn" in methods and not (tmp_path / "out/.omniq-sweep/w4-g32-rtn.json").exists():
                assert process.poll() is None
                time.sleep(0.05)
            os.kill(sorted(children(process.pid))[victim], signal.SIGTERM)
            assert process.wait(60) != 0
        finally:
            process.terminate()
        log = process.stderr.read()
    assert log.count("the same command resumes") == 1 and ("rank 1: stopped" in log) == (victim == 1)
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert not results["complete"] and [point["method"] for point in results["points"]] == ["rtn"] * ("rtn" in methods)
