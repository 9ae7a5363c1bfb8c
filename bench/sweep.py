"""Times a sweep, its rerun, and the same points as single commands, and checks that their weights are the same."""

import argparse
import filecmp
import json
import os
import subprocess
import time
from pathlib import Path
from typing import Any


def timed(command: list[str] | str, **options: Any) -> tuple[float, bytes]:
    start = time.perf_counter()
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, shell=isinstance(command, str), **options)
    return time.perf_counter() - start, output.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to omniq-sweep; give absolute paths.")
    parser.add_argument("model")
    parser.add_argument("--text", required=True)
    parser.add_argument("--eval-seqlen", default="256")
    parser.add_argument("--eval-windows", default="64")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--work", type=Path, required=True, help="a new directory")
    args, flags = parser.parse_known_args()
    args.work.mkdir(parents=True)
    there = {"cwd": args.work, "env": os.environ | {"PATH": f"{args.build.resolve() / 'tools'}:{os.environ['PATH']}"}}
    common = ["--text", args.text, "--threads", args.threads]
    sweep = ["omniq-sweep", args.model, "-o", "sweep", "--json", *common, *flags]
    sweep += ["--eval-seqlen", args.eval_seqlen, "--eval-windows", args.eval_windows]
    scoring = ["--reference", args.model, "--seqlen", args.eval_seqlen, "--windows", args.eval_windows, *common]

    first, printed = timed(sweep, **there)
    again, _ = timed(sweep, **there)
    alone = 0.0
    for point in json.loads(printed)["points"]:
        alone += timed(point["command"], **there)[0] + timed(["omniq-eval", point["name"], *scoring], **there)[0]
        for file in (args.work / point["name"]).glob("model*"):
            if not filecmp.cmp(file, args.work / "sweep" / point["path"] / file.name, shallow=False):
                raise SystemExit(f"{file} is not the sweep's")
    print(f"One by one: {alone:.0f} s\nSweep: {first:.0f} s, or {first / alone:.2f} of that")
    print(f"Rerun: {again:.1f} s, or {again / first:.4f} of the sweep")


if __name__ == "__main__":
    main()
