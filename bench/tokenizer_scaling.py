"""Times each model's tokenizer on one line of text and on one eight times as long, and prints a Markdown table.

The ratio is of the time per byte: 1 is linear, and quadratic would be 8.
"""

import argparse
import resource
import subprocess
import tempfile
from pathlib import Path

GROWTH = 8
TEXT_FOLDER = Path(__file__).resolve().parents[1] / "calib_data/text"
PROSE = " ".join(path.read_text(encoding="utf-8") for path in sorted(TEXT_FOLDER.glob("*.txt"))).replace("\n", " ")
# All but the first are one word to a pre-tokenizer, or one run to a normalizer or to the search for added tokens.
LINES = {
    "prose": PROSE,
    "one word": "there",
    "spaces": " ",
    "digits": "1234567",
    "symbols": "=",
    "Chinese": "中文的句子",
    "marks": "a" + "\u0301\u0323" * 500,  # as many in a row as NFC takes
    "token stems": "<|im_<unused",
}


def processor_seconds(build: Path, model: Path, line: str, size: int, runs: int) -> float:
    """The least of several runs. Processor time, unlike the clock, leaves out what else the machine is doing."""
    with tempfile.NamedTemporaryFile(suffix=".txt") as file:
        body = (line.encode() * (size // len(line.encode()) + 1))[:size].decode(errors="ignore")
        file.write(f"a{body}a".encode())
        file.flush()
        times = []
        for _ in range(runs):
            before = resource.getrusage(resource.RUSAGE_CHILDREN)
            command = [str(build / "tests/text/print_ids"), "corpus", str(model), str(2**31), file.name]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            after = resource.getrusage(resource.RUSAGE_CHILDREN)
            times.append(after.ru_utime - before.ru_utime + after.ru_stime - before.ru_stime)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="directories with a tokenizer")
    parser.add_argument("--build", type=Path, default=Path("build-test"))
    parser.add_argument("--bytes", type=int, default=4_000_000, help="the length of the longer line")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    print("| Tokenizer | " + " | ".join(LINES) + " |\n" + "| --- " * (len(LINES) + 1) + "|")
    for model in args.models:
        loading = processor_seconds(args.build, model, "a", 1, args.runs)
        cells = []
        for line in LINES.values():
            short, long = (
                processor_seconds(args.build, model, line, size, args.runs) - loading
                for size in (args.bytes // GROWTH, args.bytes)
            )
            cells.append(f"{args.bytes / long / 1e6:.1f} MB/s, {long / short / GROWTH:.1f}×")
        print(f"| {model.name} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
