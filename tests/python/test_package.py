"""The Python package's four calls and its commands, against the C commands."""

import json
import os
import pickle
import re
import signal
import subprocess
import sys

import pandas as pd
import pytest
from programs import weights
from reference_models import make_model

RTN = {"method": "rtn", "device": "cpu", "quiet": True}


def test_each_call_gives_what_its_command_does(omniq, package, tiny, tmp_path):
    tokens, ours, theirs = tiny / "tokens.npy", tmp_path / "py", tmp_path / "c"
    flags = ["--wbits", 3, "--symmetric", "--no-let", "--no-second-order", "--lwc-lr", 0.02, "--effort", "quick"]
    wanted = omniq.calibrate(tiny, theirs, *flags, "--ignore", "down_proj", "o_proj", "--layer-bits", "q_proj=8")
    options = {"wbits": 3, "symmetric": True, "let": False, "second_order": False, "lwc_lr": 0.02, "effort": "quick"}
    options |= {"ignore": ["down_proj", "o_proj"], "layer_bits": {"q_proj": 8}, "aug_loss": False, "seed": None}
    report = package.calibrate(tiny, ours, calib=tokens, device="cpu", quiet=True, **options)
    assert report.keys() == wanted.keys() and report["training"] == wanted["training"]
    assert weights(ours) == weights(theirs) != b""
    scores = package.evaluate(ours, reference=tiny, text=tokens, device="cpu", quiet=True)
    assert scores == omniq.result("eval", theirs, "--reference", tiny, "--text", tokens)
    assert package.export(ours, tmp_path / "a", format="dense", device="cpu", quiet=True)["format"] == "dense"
    omniq.result("export", theirs, "-o", tmp_path / "b", "--format", "dense")
    assert weights(tmp_path / "a") == weights(tmp_path / "b") != b""


def test_a_sweeps_points_go_into_pandas(package, chat_model, tmp_path):
    texts = {"calib": ["Enough words to fill four short windows."], "text": ["Others, to score on."], "eval_seqlen": 8}
    result = package.sweep(chat_model, tmp_path / "out", wbits=(3, 8), group_size=32, seqlen=8, **texts, **RTN)
    points = pd.DataFrame(result["points"]).set_index("wbits")
    assert list(points.index) == [3, 8] and points.kl[8] < points.kl[3] and points.bytes[8] > points.bytes[3]
    assert list(pd.read_csv(tmp_path / "out/results.csv").kl) == pytest.approx(list(points.kl), rel=1e-4)


def test_a_sweep_in_which_a_point_fails_raises_with_its_results(package, tiny, tmp_path):
    options = {"calib": tiny / "tokens.npy", "group_size": 32} | RTN
    package.sweep(tiny, tmp_path / "out", wbits=8, **options)
    (tmp_path / "out/.omniq-sweep/w3-g32-rtn.json").mkdir()
    with pytest.raises(package.Error) as caught:
        package.sweep(tiny, tmp_path / "out", wbits=[3, 4], **options)
    failed, worked = caught.value.result["points"]
    assert caught.value.status == "partial" and failed["error"] and worked["kl"] > 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"wbits": 9}, "--wbits must be from 2 to 8"),
        ({"bits": 4}, "did you mean --wbits"),
        ({"symetric": False}, "did you mean --symmetric"),
        ({"wbits": 3.5}, "whole number"),
        ({"wbits": [3, 4]}, "wbits cannot be a list"),
        ({"wbits": True}, "takes a value"),
        ({"symmetric": "no"}, "takes True or False"),
        ({"format": "a\0b"}, "NUL"),
        ({"epochs": 2}, "would have no effect"),
    ],
)
def test_wrong_options_are_refused(package, tiny, tmp_path, options, words):
    with pytest.raises(package.Error, match=words) as caught:
        package.calibrate(tiny, tmp_path / "out", calib=tiny / "tokens.npy", **RTN | options)
    assert pickle.loads(pickle.dumps(caught.value)).status == "input" and not (tmp_path / "out").exists()


def test_progress_and_notes_go_to_stderr_unless_quiet(package, tiny, tmp_path, capfd):
    package.calibrate(tiny, tmp_path / "a", calib=tiny / "tokens.npy", **RTN)
    assert capfd.readouterr() == ("", "")
    package.calibrate(tiny, tmp_path / "b", calib=tiny / "tokens.npy", **RTN | {"quiet": False})
    out, err = capfd.readouterr()
    assert out == "" and "calibrating on cpu" in err and re.search(r"\w: +[1-9]\d*%\|", err)


SLOW = {"wbits": 3, "batch_size": 2, "rounding_steps": 150, "device": "cpu"}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SLOW.items()]
CALL = f"""
import omniq, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start out ignoring it
try:
    omniq.calibrate(sys.argv[1], sys.argv[2], calib=sys.argv[3], **{SLOW})
except KeyboardInterrupt:
    sys.exit(130)
"""


def test_ctrl_c_stops_a_call_or_a_command_and_either_resumes(omniq, package, site, tmp_path):
    model, output = make_model(tmp_path / "model", "llama", num_hidden_layers=10), tmp_path / "out"
    tokens = model / "tokens.npy"
    for words in (["-m", "omniq", "calibrate", model, "-o", output, *FLAGS, "--calib"], ["-c", CALL, model, output]):
        command, environment = [sys.executable, *words, tokens], os.environ | {"PYTHONPATH": str(site)}
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
            next(line for line in process.stderr if re.match(r"block \d:", line))
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.stderr.read()
        assert process.returncode == 130 and not output.exists()
    assert package.calibrate(model, output, calib=tokens, quiet=True, **SLOW)["resumed_blocks"] >= 2
    omniq.calibrate(model, tmp_path / "whole", *FLAGS)
    assert weights(output) == weights(tmp_path / "whole")


@pytest.mark.parametrize("tool", ["calibrate", "eval", "export", "sweep"])
def test_the_commands_are_the_c_ones(omniq, python, tool):
    for flag in ("--help", "--no-such-flag"):
        ours, theirs = python("-m", "omniq", tool, flag), omniq.run(tool, flag)
        assert (ours.returncode, ours.stdout, ours.stderr) == (theirs.returncode, theirs.stdout, theirs.stderr)


def test_importing_takes_no_heavy_library(python):
    loaded = json.loads(python("-c", "import json, sys, omniq; print(json.dumps(list(sys.modules)))").stdout)
    assert "omniq" in loaded and not {"torch", "datasets", "pyarrow", "numpy", "jinja2"} & set(loaded)
