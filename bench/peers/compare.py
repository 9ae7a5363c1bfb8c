"""Runs omniq and its peers on the same token ids, scores all with transformers, and writes a table and a plot.

Finished rows are kept in the work directory, so the comparison can be stopped, and repeated with more rows. One from
another build or other peers is measured again when asked for. The table and the plot show every kept row.
The peers' rows that come with omniq count as kept.
Times mean something only on an otherwise idle machine.
"""

import argparse
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import snapshot_download
from rows import LABELS, MEASURED, OURS, PEERS, SAMPLED, Row, Setting, digest, keep, kept_rows, name_text, row_path
from scoring import score
from summary import plot, table
from texts import cut_windows, within_limit
from transformers import AutoConfig, logging


def locate(model: str) -> str:
    """Downloads first, so that no tool's time includes that."""
    patterns = ["*.json", "*.txt", "*.model", "*.safetensors"]
    return model if Path(model).is_dir() else str(snapshot_download(model, allow_patterns=patterns))


def command_of(tool: str, s: Setting, directory: str, windows: Path, output: Path, build: Path) -> list[str]:
    shared: list[object] = ["--group-size", s.group_size, "--threads", s.threads, "--seed", s.seed, "--output", output]
    shared += ["--device", s.device, *(["--symmetric"] if s.symmetric else [])]
    if tool not in OURS:
        peer = "autoround" if tool == SAMPLED else tool
        own = [sys.executable, Path(__file__).with_name("run_peer.py"), peer, directory]
        own += ["--windows", windows, "--bits", s.bits]
    else:
        own = [build / "tools" / "omniq-calibrate", directory, "--calib", windows, "--wbits", s.bits]
        own += ["--format", "dense", *OURS[tool][1]]
    return [str(word) for word in own + shared]


def stolen_seconds() -> float:
    """How long a virtual machine's host has kept its processors waiting."""
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


def run_measured(command: list[str], setting: Setting, log: Path) -> dict[str, Any]:
    """What the command cost, under the names that a row has for it.

    GNU time measures the memory, because a child of this large process would inherit its peak.
    """
    usage = log.with_suffix(".usage")
    environment = os.environ | {"OMP_NUM_THREADS": str(setting.threads)}
    if setting.device == "cpu":  # llm-compressor takes any GPU that it can see
        environment["CUDA_VISIBLE_DEVICES"] = ""
    start, stolen = time.perf_counter(), stolen_seconds()
    with log.with_suffix(".out").open("w") as out, log.open("w") as errors:
        timed = ["/usr/bin/time", "--format=%U %S %M", f"--output={usage}", *command]
        status = subprocess.run(timed, stdout=out, stderr=errors, env=environment, cwd=log.parent).returncode
    if status:
        raise ValueError(f"it exited with status {status}; see {log}")
    user, system, kilobytes = usage.read_text().split()
    return {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": float(user) + float(system),
        "peak_bytes": int(kilobytes) * 1024,
        "stolen_seconds": stolen_seconds() - stolen,
    }


def processor(setting: Setting) -> str:
    """A virtual machine often hides the generation from the name, but not from the numbers."""
    if setting.device == "cuda":
        return torch.cuda.get_device_name()
    about = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    return " ".join(about[key] for key in ("model name", "cpu family", "model", "CPU part") if key in about)


def version_of(tool: str, build: Path) -> str:
    return digest(Path(__file__).with_name("requirements.txt") if tool not in OURS else build / "tools/omniq-calibrate")


def is_kept(args: argparse.Namespace, setting: Setting, tool: str) -> bool:
    wanted = (setting, tool, version_of(tool, args.build))
    for row in kept_rows(args.work) + kept_rows(MEASURED):
        if (row.setting, row.tool, row.version) == wanted:
            keep(args.work, row)
            return True
    return False


def add_sampled_text(windows: Path, directory: str, setting: Setting, build: Path) -> None:
    command = [build / "bench/sampled-text", directory, windows, setting.bits, setting.seed]
    lines = subprocess.check_output([str(word) for word in command], text=True).splitlines()
    np.save(windows, np.concatenate([np.load(windows), np.loadtxt(lines, dtype=np.int64, ndmin=2)]))


def measure(args: argparse.Namespace, setting: Setting, tool: str) -> Row:
    directory = str(Path(locate(setting.model)).resolve())
    scratch = args.work.resolve() / "runs" / row_path(args.work, setting, tool).stem
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    windows, output, log = scratch / "windows.npy", scratch / "model", scratch / "run.log"
    np.save(windows, cut_windows(directory, args.calib, setting.nsamples, setting.seqlen, setting.seed).numpy())
    if tool == SAMPLED:
        add_sampled_text(windows, directory, setting, args.build)
    sizes = setting.score_windows, setting.score_seqlen
    held_out = [cut_windows(directory, text, *sizes, None).to(setting.device) for text in args.text]
    command = command_of(tool, setting, directory, windows, output, args.build.resolve())
    figures = run_measured(command, setting, log)
    if tool not in OURS:
        figures |= json.loads(log.with_suffix(".out").read_text().splitlines()[-1])
    scores = tuple(score(output, directory, held_out, setting.bits, setting.group_size))
    shutil.rmtree(output)
    return Row(setting, tool, scores, **figures, version=version_of(tool, args.build), processor=processor(setting))


def supports(tool: str, model: str) -> bool:
    """llm-compressor's AWQ knows no layers to smooth in GPT-2."""
    return tool != "awq" or AutoConfig.from_pretrained(locate(model)).model_type != "gpt2"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/compare", description=__doc__)
    parser.add_argument("models", nargs="+", help="model directories or hub names")
    parser.add_argument("--calib", type=Path, required=True, help="the text to calibrate on")
    parser.add_argument(
        "--text",
        type=Path,
        action="append",
        required=True,
        help="another text, to score on; give one for each kind. Chats in a .jsonl go through the model's template",
    )
    parser.add_argument("--tools", nargs="+", choices=list(LABELS), default=[*PEERS, "rtn", "quick", "standard"])
    parser.add_argument("--bits", nargs="+", type=int, default=[4, 3, 2])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="each draws other windows")
    parser.add_argument("--group-size", type=int, default=64)
    parser.add_argument("--symmetric", action="store_true")
    parser.add_argument("--nsamples", type=int, default=128)
    parser.add_argument("--seqlen", type=int, default=128)
    parser.add_argument("--score-windows", type=int, default=4, help="of each text")
    parser.add_argument("--score-seqlen", type=int, default=2048, help="or the model's limit")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="for every tool, and the scoring")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--again", action="store_true", help="measure these rows even if they are kept")
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--work", type=Path, default=Path("out/compare"))
    args = parser.parse_args()
    for path in (args.calib, *args.text):
        if not path.is_file():
            parser.error(f"there is no file {path}")
    if args.calib.read_bytes() in [text.read_bytes() for text in args.text]:
        parser.error("--text must differ from --calib")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch finds no GPU")
    if set(args.tools) - set(PEERS) and not (args.build / "tools" / "omniq-calibrate").exists():
        parser.error(f"omniq is not built in {args.build}; run scripts/quickstart, or name a build with --build")
    return args


def main() -> None:
    args = parse_arguments()
    logging.disable_progress_bar()
    failures = 0
    for model, seed, bits, tool in itertools.product(args.models, args.seeds, args.bits, args.tools):
        score_seqlen = within_limit(locate(model), args.score_seqlen)
        score_windows = args.score_windows * args.score_seqlen // score_seqlen  # as many tokens
        sizes = (args.nsamples, args.seqlen, score_windows, score_seqlen, args.group_size)
        texts = (name_text(args.calib), tuple(map(name_text, args.text)))
        setting = Setting(model, *texts, *sizes, args.symmetric, args.threads, seed, bits, args.device)
        title = f"{model}, {bits} bits, seed {seed}, {LABELS[tool]}"
        if not supports(tool, model):
            print(f"{title}: left out, since it does not support this model", file=sys.stderr)
        elif args.again or not is_kept(args, setting, tool):
            try:
                row = measure(args, setting, tool)
                keep(args.work, row)
                print(f"{title}: KL {row.kl:.4f}, PPL {row.perplexity:.2f}, {row.seconds:.0f} s", file=sys.stderr)
            except ValueError as problem:
                print(f"{title}: failed: {problem}", file=sys.stderr)
                failures += 1
    if rows := kept_rows(args.work):
        (args.work / "results.md").write_text(table(rows))
        plot(rows, args.work / "kl-against-time.svg")
        print(table(rows))
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
