"""Compares omniq's GGUF files with llama-quantize's, by llama.cpp's own measure of KL, and prints a Markdown table.

llama-quantize gets an importance matrix from the same text, and the same type for every tensor. Its files and scores
are kept in the work directory.
"""

import argparse
import json
import re
import subprocess
from pathlib import Path

import gguf
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM


def run(*command: object) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def write_floats(model: str, like: Path, output: Path) -> None:
    """The original weights in F32, under the metadata of one of omniq's files."""
    original = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    family, config = original.config.model_type, original.config
    if family not in ("gpt2", "llama"):
        raise SystemExit(f"this script converts only gpt2 and llama models, not {family}")
    writer = gguf.GGUFWriter(output, family)
    for key, field in gguf.GGUFReader(like).fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers)
    for name, weight in original.named_parameters():
        if ".c_" in name and weight.ndim == 2:
            weight = weight.T
        if "q_proj" in name or "k_proj" in name:
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(str(names.get_name(name, (".weight", ".bias"))), weight.detach().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def types_in(file: Path) -> dict[str, str]:
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}


def llama(args: argparse.Namespace, program: str, *arguments: object) -> str:
    return run(
        args.llama_cpp / "bin" / f"llama-{program}",
        "-t",
        args.threads,
        "-c",
        args.seqlen,
        "-b",
        args.seqlen,
        *arguments,
    )


def divergence(args: argparse.Namespace, file: Path) -> float:
    printed = llama(args, "perplexity", "-m", file, "--kl-divergence-base", args.work / "logits", "--kl-divergence")
    return float(re.findall(r"Mean +KLD: +([\d.]+)", printed)[0])


def their_divergence(args: argparse.Namespace, name: str, ours: Path) -> float:
    floats, matrix, theirs = args.work / "floats.gguf", args.work / "matrix.gguf", args.work / f"their-{name}.gguf"
    if not matrix.exists():
        write_floats(args.model, ours, floats)
        llama(
            args,
            "perplexity",
            "-m",
            floats,
            "-f",
            args.text,
            "--chunks",
            args.windows,
            "--kl-divergence-base",
            args.work / "logits",
        )
        llama(
            args, "imatrix", "-m", floats, "-f", args.calib, "--chunks", args.matrix_windows, "--no-ppl", "-o", matrix
        )
    kinds, kept = types_in(ours), theirs.with_suffix(".kl")
    if not kept.exists():
        embedding = kinds["token_embd.weight"]
        tables = ["--token-embedding-type", embedding, "--output-tensor-type", kinds.get("output.weight", embedding)]
        run(
            args.llama_cpp / "bin/llama-quantize",
            "--pure",
            "--imatrix",
            matrix,
            *tables,
            floats,
            theirs,
            name,
            args.threads,
        )
        kept.write_text(str(divergence(args, theirs)))
    if types_in(theirs) != kinds:
        raise SystemExit(f"{theirs} and {ours} differ in their tensors' types")
    return float(kept.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model directory or hub name")
    parser.add_argument("--calib", type=Path, required=True, help="the text to calibrate on")
    parser.add_argument("--text", type=Path, required=True, help="another text, to score on")
    parser.add_argument("--types", nargs="+", default=["q4_0", "q4_k", "q3_k", "q2_k"])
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
    print("| Type | MB | llama-quantize KL | omniq KL | Ratio |\n|---|---:|---:|---:|---:|")
    for name in args.types:
        ours = args.work / f"our-{name}.gguf"
        flags = ["--gguf-type", name, "--effort", args.effort, "--threads", args.threads, "--overwrite", "--json"]
        report = json.loads(
            run(args.build / "tools/omniq-calibrate", args.model, "-o", ours, "--calib", args.calib, *flags)
        )
        theirs, own = their_divergence(args, name, ours), divergence(args, ours)
        print(
            f"| {name.upper()} | {report['bytes'] / 1e6:.1f} | {theirs:.4f} | {own:.4f} | {own / theirs:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
