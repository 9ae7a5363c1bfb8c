"""From ids back to text, against the `tokenizers` and `sentencepiece` libraries."""

import json
import random
import shutil
import subprocess

import pytest
import sentencepiece
import test_tokenizer_families as kinds
from huggingface_hub import hf_hub_download
from sample_texts import TEXTS
from tokenizers import Tokenizer, decoders

SAMPLES = [*TEXTS[:150], "<s> a</s>b<|im_start|>user\n<tool_call>[INST]<start_of_turn>  two\0\n"]
# Llama's own also strips one leading space, which a continuation must keep.
MARKS = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])


@pytest.fixture
def decode(print_ids, tmp_path):
    return lambda lists, model=tmp_path: print_ids("decode", model, stdin=json.dumps(lists).encode())


def assert_decodes_alike(decode, tokenizer, lists):
    for ids, text in zip(lists, decode(lists), strict=True):
        assert text == tokenizer.decode(ids, skip_special_tokens=False), ids


def random_ids(tokenizer, highest):
    """Many are single bytes, which break off characters in every way; some have no token."""
    rng = random.Random(0)
    return [rng.choices(range(top), k=12) for top in [highest, tokenizer.get_vocab_size() + 50] for _ in range(500)]


@pytest.mark.parametrize("repository", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published(repository, decode, tmp_path):
    tokenizer = Tokenizer.from_file(shutil.copy(hf_hub_download(repository, "tokenizer.json"), tmp_path))
    lists = [tokenizer.encode(text).ids for text in SAMPLES]
    assert_decodes_alike(decode, tokenizer, [[], *lists, *random_ids(tokenizer, 260)])


@pytest.mark.parametrize("family", [kinds.llama2, kinds.mistral, kinds.gemma, kinds.qwen, kinds.opt])
def test_families_also_from_gguf(family, decode, build_dir, tmp_path):
    tokenizer = family()
    if tokenizer.model.byte_fallback:
        tokenizer.decoder = MARKS
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    lists = [tokenizer.encode(text).ids for text in SAMPLES]
    assert_decodes_alike(decode, tokenizer, lists)
    size = str(tokenizer.get_vocab_size())
    subprocess.run([build_dir / "tests/text/write_vocabulary", tmp_path, size, "test", tmp_path / "out"], check=True)
    assert decode(lists, tmp_path / "out/model.gguf") == decode(lists)


def test_added_tokens_are_not_read_as_bytes(decode, build_dir, tmp_path):
    tokenizer = kinds.qwen()
    tokenizer.add_tokens(["café", "<a b>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    size, ids = str(tokenizer.get_vocab_size()), tokenizer.encode("a café<a b>").ids
    subprocess.run([build_dir / "tests/text/write_vocabulary", tmp_path, size, "test", tmp_path / "out"], check=True)
    assert decode([ids]) == decode([ids], tmp_path / "out/model.gguf") == ["a café<a b>"]


def test_tokenizer_model_keeps_the_leading_space(decode, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(kinds.trained(**kinds.LLAMA))
    original = sentencepiece.SentencePieceProcessor(model_proto=kinds.trained(**kinds.LLAMA))
    lists = original.encode(["the end", "naïve 漢字 😀\n\tx  y"])
    assert decode(lists) == [" " + text for text in original.decode(lists)]


def test_broken_bytes_spare_the_characters_around_them(decode, tmp_path):
    """As in Python. The `tokenizers` library would replace the whole run of byte tokens."""
    tokenizer, rng = kinds.llama2(), random.Random(0)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    runs = [bytes(rng.choices(b"A\x80\x8f\x90\x9f\xa0\xbf\xc0\xc2\xe0\xe2\xed\xf0\xf4\xf5", k=6)) for _ in range(3000)]
    lists = [[tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in run] for run in runs]
    assert decode(lists) == [run.decode(errors="replace") for run in runs]
