"""omniq's token ids against the `tokenizers` library, and its .npy reader against NumPy."""

import gzip
import itertools
import json
import shutil
import unicodedata
import zlib

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from sample_texts import AWKWARD, OLD_CHARACTERS, TEXTS, mixed_text, random_texts
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2_PATTERN = LLAMA3_PATTERN.replace(r"\p{N}{1,3}", r"\p{N}")
CASED_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
POSSESSIVE_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
DEEPSEEK_PATTERNS = [
    "[\r\n]",
    r"\s?[A-Za-zµÀ-ÖØ-öø-ƺ𐐀-𐑏]+",
    r"\s?[!-/:-~！-／：-～‘-‟　-。]+",
    r"\s+$",
    "[一-龥ࠀ-一가-퟿]+",
]
DEEPSEEK3_PATTERNS = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
]
MIXED = mixed_text(["<s>", "<|endoftext|>", "<|im_start|>"])


@pytest.fixture
def assert_same_ids(print_ids, tmp_path):
    """Takes a tokenizer, or None for the tokenizer.json that is already in tmp_path."""

    def compare(tokenizer, texts=TEXTS):
        path = str(tmp_path / "tokenizer.json")
        if tokenizer:
            tokenizer.save(path)
        reference = Tokenizer.from_file(path)
        ours = print_ids("encode", tmp_path, stdin=json.dumps(texts).encode())
        for text, ids in zip(texts, ours["ids"], strict=True):
            same = ids == reference.encode(text, add_special_tokens=False).ids
            assert same, ascii(text[:200])  # pytest would take minutes to describe how long lists differ
        bos = [ours["bos"]] if ours["bos"] >= 0 else []
        assert bos + ours["ids"][0] == reference.encode(texts[0]).ids

    return compare


def split(pattern):
    return pre.Split(Regex(pattern), "isolated")


def bytes_after(*stages, **options):
    return pre.Sequence([*stages, pre.ByteLevel(**{"add_prefix_space": False, "use_regex": False, **options})])


def train(pre_tokenizer, alphabet, special_tokens):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(
        vocab_size=1500, initial_alphabet=alphabet, special_tokens=special_tokens, limit_alphabet=256
    )
    tokenizer.train_from_iterator(TEXTS[:300], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


@pytest.fixture(scope="module")
def byte_level():
    """Trained on unsplit text, so that merges cross every kind of boundary and a wrong split changes the ids."""
    vocabulary, merges = train(bytes_after(), pre.ByteLevel.alphabet(), ["<s>", "</s>"])

    def assemble(pre_tokenizer, **options):
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, **options))
        tokenizer.pre_tokenizer = pre_tokenizer
        tokenizer.add_special_tokens(["<s>", "</s>", "<|im_start|>"])
        return tokenizer

    return assemble


@pytest.fixture(scope="module")
def sentencepiece_like():
    vocabulary, merges = train(pre.Metaspace(split=False), [], ["<unk>", "<s>", "</s>"])

    def assemble(byte_tokens=range(256), normalized=False, **options):
        tokens = [*vocabulary, *(f"<0x{byte:02X}>" for byte in byte_tokens)]
        ids = {token: i for i, token in enumerate(dict.fromkeys(tokens))}
        options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True, **options}
        tokenizer = Tokenizer(models.BPE(ids, merges, **{key: value for key, value in options.items() if value}))
        tokenizer.add_special_tokens([AddedToken(name, normalized=normalized) for name in ("<unk>", "<s>", "</s>")])
        tokenizer.post_processor = bos_template(tokenizer)
        return tokenizer

    return assemble


def bos_template(tokenizer):
    return processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))])


@pytest.mark.parametrize("repository", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published_tokenizers(repository, assert_same_ids, tmp_path):
    shutil.copy(hf_hub_download(repository, "tokenizer.json"), tmp_path)
    assert_same_ids(None, [*TEXTS, MIXED, "".join(OLD_CHARACTERS), "ab" * 20000 + " " * 20000 + "7" * 20000])


def test_llama3_style(byte_level, assert_same_ids, tmp_path):
    tokenizer = byte_level(bytes_after(split(LLAMA3_PATTERN)), ignore_merges=True)
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), bos_template(tokenizer)])
    description = json.loads(tokenizer.to_str())
    del description["model"]["merges"][300:]  # leaves tokens that only ignore_merges can reach
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    assert_same_ids(None, [*TEXTS, MIXED])


def test_qwen2_style(byte_level, assert_same_ids):
    tokenizer = byte_level(bytes_after(split(QWEN2_PATTERN)))
    tokenizer.normalizer = normalizers.NFC()
    marks = [c for c in OLD_CHARACTERS if unicodedata.combining(c)]
    everything = "".join(OLD_CHARACTERS)
    decomposed = unicodedata.normalize("NFD", everything)
    jamo = "\u11a7\uac00\u11a7\u1100\u1161\u11a7"
    assert_same_ids(tokenizer, [*TEXTS, *random_texts(marks + list("aeoAUάκᾳ") * 20), everything, decomposed, jamo])


PRE_TOKENIZERS = {
    "deepseek": bytes_after(*map(split, DEEPSEEK_PATTERNS), pre.Digits(individual_digits=True)),
    "deepseek3": bytes_after(*map(split, DEEPSEEK3_PATTERNS)),
    "falcon": pre.Sequence(
        [pre.Punctuation("contiguous"), pre.ByteLevel(add_prefix_space=False), pre.Digits(), split("[0-9][0-9][0-9]")]
    ),
    "cased": bytes_after(split(CASED_PATTERN)),
    "possessive": bytes_after(split(POSSESSIVE_PATTERN)),
    "prefix space": bytes_after(pre.Punctuation(), add_prefix_space=True, use_regex=True),
}


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_pre_tokenizers(name, byte_level, assert_same_ids):
    assert_same_ids(byte_level(PRE_TOKENIZERS[name]))


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("behavior", ["isolated", "removed", "merged_with_previous", "merged_with_next", "contiguous"])
def test_split_behaviors(behavior, invert, byte_level, assert_same_ids):
    for pattern in [".", Regex("[ae]| +"), Regex("a*")]:
        stages = bytes_after(pre.Split(pattern, behavior, invert), add_prefix_space=True)
        assert_same_ids(byte_level(stages), random_texts("aaet. é"))


@pytest.mark.parametrize(
    "pattern",
    [
        r"\s",
        r"[\S]",
        r"[^\S\n]+",
        r"^.|.$",
        r"\A.|.\z|.\Z",
        r"\d{,2}\.",
        r"(\d\d){1,2}+",
        r"e\p{L}{2}?",
        r"\p{L}{2,3}?",
        r"\h+|\v",
        r"[\u4e00-\u9fff]|\x41|\x{e9}",
        r"\p{Han}+|\p{Greek}|\P{L}{3}",
        r"(?i)the|DOG",
        r"(?<=e)\s|(?<!\d)\d|(?>o+)",
        r"{x|[]]|\}",
        r"\w+\b|\W\B",
        r"[\p{L}&&[^a-e]]+| ?[^(\s|[.,!?])]+",
        r"t(?i)HE|\p{Alnum}",
    ],
)
def test_pattern_dialect(pattern, byte_level, assert_same_ids):
    tokenizer = byte_level(bytes_after())
    tokenizer.normalizer = normalizers.Replace(Regex(pattern), "#")
    assert_same_ids(tokenizer, TEXTS[:200])


@pytest.mark.parametrize("normalized", [False, True])
def test_llama2_style(normalized, sentencepiece_like, assert_same_ids):
    tokenizer = sentencepiece_like(normalized=normalized)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    assert_same_ids(tokenizer, [*TEXTS, " ".join(TEXTS)])


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize("scheme", ["always", "first", "never"])
def test_metaspace(scheme, cut, sentencepiece_like, assert_same_ids):
    tokenizer = sentencepiece_like()
    tokenizer.pre_tokenizer = pre.Sequence([pre.Digits(), pre.Metaspace(prepend_scheme=scheme, split=cut)])
    assert_same_ids(tokenizer)


@pytest.mark.parametrize(
    "options",
    [
        {"byte_fallback": False},
        {"byte_fallback": False, "fuse_unk": False},
        {"byte_fallback": False, "unk_token": None},
        {"byte_tokens": range(0xE0)},
        {"byte_tokens": range(0xE0), "fuse_unk": False},
    ],
    ids=str,
)
def test_unknown_characters(options, sentencepiece_like, assert_same_ids):
    assert_same_ids(sentencepiece_like(**options))


def test_added_tokens_with_every_flag(byte_level, assert_same_ids):
    tokenizer = byte_level(bytes_after(use_regex=True))
    tokenizer.normalizer = normalizers.NFC()
    flags = ("single_word", "lstrip", "rstrip", "normalized")
    tokens = [
        AddedToken(f"e\u0301{i}", **dict(zip(flags, values, strict=True)))
        for i, values in enumerate(itertools.product([False, True], repeat=len(flags)))
    ]
    tokenizer.add_tokens([*tokens, "  ", "   ", "\n\n", "th", "the"])
    names = [token.content for token in tokens]
    neighbours = [*" \n\t\xa0\u3000" * 4, *"x_1-²Ⅷⓐ\u200d\u0301中", "the"]
    composed = [unicodedata.normalize("NFC", name) for name in names]
    assert_same_ids(tokenizer, random_texts(names + composed + neighbours * 2, 1000))


def test_added_tokens_that_are_space_and_swallow_space(byte_level, assert_same_ids):
    tokenizer = byte_level(bytes_after())
    tokenizer.add_tokens([AddedToken("\n", lstrip=True, rstrip=True), AddedToken("\t", rstrip=True)])
    assert_same_ids(tokenizer, random_texts("\n\t  a"))


def test_added_tokens_are_numbered_as_the_library_numbers_them(byte_level, assert_same_ids, tmp_path):
    tokenizer = byte_level(bytes_after())
    tokenizer.add_tokens(["quick", "lazy"])
    description = json.loads(tokenizer.to_str())
    description["added_tokens"][-2]["id"] += 50
    description["added_tokens"].insert(-1, description["added_tokens"][-2])
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    assert_same_ids(None, AWKWARD)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_files_and_a_pipe(encoding, byte_level, print_ids, tmp_path):
    tokenizer = byte_level(bytes_after(split(LLAMA3_PATTERN)))
    tokenizer.post_processor = bos_template(tokenizer)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    text = "\n".join(AWKWARD[5:11] * 300)
    saved = text.replace("\n", "\r\n").encode(encoding)
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(saved[:999]) + gzip.compress(saved[999:]))
    corpus = print_ids("corpus", tmp_path, tokenizer.get_vocab_size(), tmp_path / "a.txt.gz", "/dev/stdin", stdin=saved)
    assert [corpus["bos"], *corpus["ids"]] == tokenizer.encode(f"{text}\n\n{text}").ids
    assert corpus["window_length"] == 0


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)], ids=str)
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["<i4", ">i4", "<i8", ">i8"])
def test_npy_layouts(dtype, order, version, print_ids, tmp_path):
    windows = np.random.default_rng(1).integers(200_000, size=(5, 7), dtype=np.int32)
    with open(tmp_path / "ids.npy", "wb") as file:
        np.lib.format.write_array(file, windows.astype(dtype, order=order), version)
    assert print_ids("corpus", tmp_path, 200_000, tmp_path / "ids.npy") == {
        "ids": windows.ravel().tolist(),
        "window_length": 7,
        "bos": -1,
        "crc32": zlib.crc32(windows.tobytes()),
    }


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.zeros((2, 3), "<f4"), "dtype <f4"),
        (np.zeros((2, 3), "<u2"), "dtype <u2"),
        (np.zeros((2, 3), [("shape", "<i4")]), "dtype of a record"),
        (np.array([[1], [2, 3]], object), r"dtype \|O"),
        (np.zeros((), int), r"shape \(\)"),
        (np.zeros(6, int), r"shape \(6,\)"),
        (np.zeros((2, 1, 3), int), r"shape \(2, 1, 3\)"),
        (np.zeros((0, 3), int), "is empty"),
        (np.array([[1, 2], [-100, 3]], ">i4"), r"id -100 at \[1, 0\]"),
        (np.array([[1, 2**32 + 1]]), "id 4294967297"),
    ],
)
def test_npy_refusals(array, words, print_ids, tmp_path):
    np.save(tmp_path / "ids.npy", array)
    with pytest.raises(ValueError, match=rf"ids\.npy .*{words}"):
        print_ids("corpus", tmp_path, 10, tmp_path / "ids.npy")
