"""Takes a full-size model through the emulator's timeline, and prints how much of each run the card is busy.

The card is a model with assumed rates, so no time here is a measurement of a GPU. The host's work is real, and needs
an otherwise idle machine. A 7B model takes 25 GB of disk, and 14 GB of memory for the file cache.
Unknown flags go to omniq-calibrate.
"""

import argparse
import json
import os
import shutil
import subprocess
from pathlib import Path

from stages import stages_table


def run(args: argparse.Namespace, model: Path, bits: int, ranks: int, flags: list[str]) -> None:
    totals, output = args.work / "timeline.json", args.work / "output"
    card = {"TIMELINE": totals, "MEMORY_MIB": args.card_gigabytes * 1000**3 >> 20, "GPUS": ranks}
    environment = os.environ | {f"OMNIQ_EMULATED_{name}": str(value) for name, value in card.items()}
    environment["OMNIQ_CUDA_MODULE"] = str(args.build.resolve() / "tests/cuda/omniq-cuda-emulated.so")
    command: list[object] = ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", ranks] if ranks > 1 else []
    command += [args.build / "tools/omniq-calibrate", model, "-o", output, "--calib", model / "tokens.npy"]
    command += ["--device", "cuda", "--wbits", bits, "--overwrite", "--json", "--quiet", *flags]
    for file in model.glob("*.safetensors"):  # so that the disk's speed does not count
        subprocess.run(["cat", file], check=True, stdout=subprocess.DEVNULL)
    done = subprocess.run([str(word) for word in command], check=True, stdout=subprocess.PIPE, env=environment)
    shutil.rmtree(output)
    report, timeline = json.loads(done.stdout), json.loads(totals.read_text())
    print(
        f"{args.shape}, {bits} bits, {ranks} of the modelled cards: busy for {timeline['busy_seconds']:.1f} of "
        f"{timeline['seconds']:.1f} s, or {timeline['busy_seconds'] / timeline['seconds']:.1%}, in "
        f"{timeline['launches']:,} launches and {report['device_memory_bytes'] / 1e9:.1f} GB.\n\n"
        f"{stages_table(report)}\n",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--work", type=Path, required=True, help="keeps the generated models")
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--shape", choices=["7b", "moe", "tiny", "tiny-moe"], default="7b")
    parser.add_argument("--blocks", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=512, help="in each of the 128 windows")
    parser.add_argument("--bits", nargs="+", type=int, default=[4, 3])
    parser.add_argument("--ranks", nargs="+", type=int, default=[1])
    parser.add_argument("--card-gigabytes", type=int, default=80)
    args, flags = parser.parse_known_args()
    model = args.work / f"{args.shape}-{args.blocks}-{args.tokens}"
    if not (model / "tokens.npy").exists():
        shape = [args.shape, str(args.blocks), str(args.tokens)]
        subprocess.run([args.build / "bench/make-shaped-model", model, *shape], check=True)
    for bits in args.bits:
        for ranks in args.ranks:
            run(args, model, bits, ranks, flags)


if __name__ == "__main__":
    main()
