"""Compares omniq's GGUF files with llama-quantize's, by llama.cpp's own measure of KL, and prints a Markdown table.

llama-quantize runs plainly and with an importance matrix from the same text, and gives every tensor the type that omniq
does. The matrix and the original's logits are kept in the work directory.
"""

import argparse
import json
import random
import re
import subprocess
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import gguf
from huggingface_hub import snapshot_download


@dataclass
class Cost:
    cpu_seconds: float
    peak_bytes: int

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.cpu_seconds + other.cpu_seconds, max(self.peak_bytes, other.peak_bytes))


def run(*command: object) -> tuple[str, Cost]:
    """GNU time measures the memory, because a child of this large process would inherit its peak."""
    with tempfile.NamedTemporaryFile("r") as usage:
        timed = ["/usr/bin/time", "--format=%U %S %M", f"--output={usage.name}", *map(str, command)]
        done = subprocess.run(timed, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
        user, system, kilobytes = usage.read().split()
    return done.stdout, Cost(float(user) + float(system), int(kilobytes) * 1024)


def write_builtin_text(path: Path) -> Path:
    """Shuffled, since llama-imatrix reads from the start, and omniq draws its windows from the whole."""
    text = "".join(file.read_text() for file in sorted((Path(__file__).parents[1] / "calib_data/text").iterdir()))
    pieces = [text[start : start + 500] for start in range(0, len(text), 500)]
    random.Random(0).shuffle(pieces)
    path.write_text("".join(pieces))
    return path


def types_in(file: Path) -> dict[str, str]:
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}


def llama(args: argparse.Namespace, program: str, *arguments: object) -> tuple[str, Cost]:
    sizes = ["-t", args.threads, "-c", args.seqlen, "-b", args.seqlen]
    return run(args.llama_cpp / "bin" / f"llama-{program}", *sizes, *arguments)


def calibrate(args: argparse.Namespace, output: Path, name: str, *flags: object) -> Cost:
    flags += ("--gguf-type", name, "--threads", args.threads, "--overwrite")
    return run(args.build / "tools/omniq-calibrate", args.model, "-o", output, *flags)[1]


def prepare(args: argparse.Namespace) -> Cost:
    """Writes the float model, its logits and the importance matrix, and gives what the last cost."""
    floats, kept = args.work / "floats.gguf", args.work / "matrix.json"
    if not kept.exists():
        calibrate(args, floats, "f16")
        calib = args.calib or write_builtin_text(args.work / "builtin.txt")
        logits = ["--chunks", args.windows, "--kl-divergence-base", args.work / "logits"]
        llama(args, "perplexity", "-m", floats, "-f", args.text, *logits)
        matrix = ["--chunks", args.matrix_windows, "--no-ppl", "-o", args.work / "matrix.gguf"]
        kept.write_text(json.dumps(asdict(llama(args, "imatrix", "-m", floats, "-f", calib, *matrix)[1])))
    return Cost(**json.loads(kept.read_text()))


def quantize(args: argparse.Namespace, name: str, ours: Path, theirs: Path, *flags: object) -> Cost:
    """A name with a size at its end, or IQ4_NL, is a mix, and any other one type throughout."""
    kinds = types_in(ours)
    if not name.endswith(("_s", "_m", "_l", "_xs", "_nl")):
        embedding = kinds["token_embd.weight"]
        head = kinds.get("output.weight", embedding)
        flags += ("--pure", "--token-embedding-type", embedding, "--output-tensor-type", head)
    cost = run(args.llama_cpp / "bin/llama-quantize", *flags, args.work / "floats.gguf", theirs, name, args.threads)[1]
    if types_in(theirs) != kinds:
        raise SystemExit(f"{theirs} and {ours} differ in their tensors' types")
    return cost


def print_row(args: argparse.Namespace, name: str, tool: str, file: Path, cost: Cost) -> None:
    printed = llama(args, "perplexity", "-m", file, "--kl-divergence-base", args.work / "logits", "--kl-divergence")[0]
    kl, perplexity, base = (
        float(re.findall(rf"Mean +{label} *: +([\d.]+)", printed)[0]) for label in ("KLD", r"PPL\(Q\)", r"PPL\(base\)")
    )
    print(
        f"| {name.upper()} | {tool} | {file.stat().st_size / 1e6:.1f} | {kl:.4f} | {perplexity:.2f} | {base:.2f} "
        f"| {cost.cpu_seconds:.0f} | {cost.peak_bytes / 1e6:.0f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model directory or hub name")
    parser.add_argument("--calib", type=Path, help="the text to calibrate on, if not the built-in one")
    parser.add_argument("--text", type=Path, required=True, help="another text, to score on")
    parser.add_argument("--types", nargs="*", default=["q4_0", "q4_k", "q3_k", "q2_k"])
    parser.add_argument("--effort", default="auto")
    parser.add_argument("--seqlen", type=int, default=512, help="of llama.cpp's windows")
    parser.add_argument("--windows", type=int, default=24, help="to score on")
    parser.add_argument("--matrix-windows", type=int, default=64)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--llama-cpp", type=Path, default=Path(".llama-cpp"))
    parser.add_argument("--work", type=Path, required=True, help="a directory for this model and these texts alone")
    args = parser.parse_args()
    if not Path(args.model).is_dir():
        args.model = snapshot_download(args.model, allow_patterns=["*.json", "*.txt", "*.model", "*.safetensors"])
    args.work.mkdir(parents=True, exist_ok=True)
    matrix_cost = prepare(args)
    print("| Type | Tool | MB | KL | Perplexity | In float | CPU seconds | Peak MB |\n|---|---|" + "---:|" * 6)
    for name in args.types:
        ours, theirs = args.work / f"our-{name}.gguf", args.work / f"their-{name}.gguf"
        cost = calibrate(args, ours, name, "--effort", args.effort, *(["--calib", args.calib] if args.calib else []))
        print_row(args, name, "omniq", ours, cost)
        cost = matrix_cost + quantize(args, name, ours, theirs, "--imatrix", args.work / "matrix.gguf")
        print_row(args, name, "llama-quantize with a matrix", theirs, cost)
        print_row(args, name, "llama-quantize", theirs, quantize(args, name, ours, theirs))


if __name__ == "__main__":
    main()
