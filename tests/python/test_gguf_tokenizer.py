"""A tokenizer in a GGUF file: llama.cpp and omniq must both get from it the ids that the original gives."""

import json
import re
import shutil
import subprocess
import unicodedata

import pytest
import sentencepiece
import test_tokenizer_families as kinds
from gguf import GGUFReader, GGUFWriter, TokenType
from huggingface_hub import hf_hub_download
from sample_texts import AWKWARD, BUILT_IN_LINES
from test_tokenizer_families import GEMMA, GPT4O, LLAMA, LLAMA3, SIZE, TEKKEN, write_json
from tokenizers import Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers import AutoTokenizer, GemmaTokenizer, GPT2Tokenizer, Qwen2Tokenizer

# Where a tokenizer gets less than the whole text, the reason is one of the differences that docs/inputs.md lists.
PROSE = "".join(BUILT_IN_LINES[::15]) + "\n".join(AWKWARD[2:11]) + "\n" + " " * 37 + "end"
COMPOSED = unicodedata.normalize("NFC", PROSE)
UNMARKED = "".join(c for c in PROSE if not unicodedata.category(c).startswith("M"))
NO_MARKS_OR_LONG_S = UNMARKED.replace("ſ", "s")
SPECIALS = "<s>Hello</s> <s> a<unk><|endoftext|> <|im_start|>user\n<|end|> \n<tool_call>[INST]<start_of_turn><unused12>"


def split_at(pattern, ignore_merges=False, behavior="isolated"):
    parts = kinds.byte_level()
    parts["vocab"]["Ġquick"] = parts["vocab"].get("Ġquick", SIZE)  # which no merge makes
    tokenizer = Tokenizer(models.BPE(**parts, ignore_merges=ignore_merges))
    split = pre.Split(Regex(pattern), behavior, invert=behavior == "removed")
    tokenizer.pre_tokenizer = pre.Sequence([split, pre.ByteLevel(add_prefix_space=False, use_regex=False)])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(["<s>", "<pad>", "</s>", "<unk>"])
    return tokenizer


def falcon():
    """Trained on split text, as the real one was: llama.cpp counts on there being no merge of a space and a digit."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = kinds.falcon().pre_tokenizer
    alphabet, specials = pre.ByteLevel.alphabet(), ["<|endoftext|>"]
    trainer = trainers.BpeTrainer(vocab_size=SIZE, initial_alphabet=alphabet, special_tokens=specials)
    tokenizer.train_from_iterator(kinds.TRAINING_TEXT, trainer)
    return tokenizer


@pytest.fixture
def describe(build_dir, tmp_path):
    """Writes the tokenizer in tmp_path to a GGUF file of its own."""

    def run(vocabulary, name="test"):
        command = [build_dir / "tests/text/write_vocabulary", tmp_path, str(vocabulary), name, tmp_path / "out"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode == 2:
            raise ValueError(done.stderr)
        assert done.returncode == 0, done.stderr
        return tmp_path / "out/model.gguf"

    return run


def metadata(file):
    fields = GGUFReader(file).fields
    return {re.sub(r"^tokenizer\.(ggml\.)?", "", key): field.contents() for key, field in fields.items()}


@pytest.fixture(params=["omniq", "llama.cpp"])
def check(request, print_ids):
    """Checks the ids that one engine gets from a GGUF file, with any BOS."""
    prefix = request.getfixturevalue("llama_cpp") if request.param == "llama.cpp" else None

    def run(file, text, expected):
        if prefix:
            command = [prefix / "bin/llama-tokenize", "-m", file, "--stdin", "--ids", "--no-escape", "--log-disable"]
            ids = json.loads(subprocess.check_output(command, input=text.encode()))
        else:
            found = print_ids("encode", file, stdin=json.dumps([text]).encode())
            ids = [found["bos"]] * (found["bos"] >= 0) + found["ids"][0]
        at = next((i for i, (a, b) in enumerate(zip(ids, expected, strict=False)) if a != b), len(ids))
        assert ids[max(at - 5, 0) :][:10] == expected[max(at - 5, 0) :][:10], f"at token {at}"

    return run


KINDS = {
    "llama2": (kinds.llama2, PROSE + SPECIALS),
    "phi3": (kinds.phi3, PROSE + SPECIALS),
    "mistral": (kinds.mistral, PROSE + "</s>[INST]"),
    "gemma": (kinds.gemma, PROSE + SPECIALS),
    "qwen2": (kinds.qwen, COMPOSED + SPECIALS.replace("</s>", "")),
    "falcon": (falcon, PROSE + SPECIALS),
    "gpt-2": (kinds.opt, PROSE + SPECIALS),
    "llama-bpe": (lambda: split_at(LLAMA3, ignore_merges=True), PROSE + SPECIALS),
    "dbrx": (lambda: split_at(LLAMA3, behavior="removed"), PROSE + SPECIALS),
    "tekken": (lambda: split_at(TEKKEN, ignore_merges=True), UNMARKED + SPECIALS),
    "gpt-4o": (lambda: split_at(GPT4O), NO_MARKS_OR_LONG_S + SPECIALS),
    "gpt-oss": (lambda: kinds.split_by(GPT4O, ignore_merges=True), NO_MARKS_OR_LONG_S),
    "minimax": (lambda: split_at(GPT4O, behavior="removed"), NO_MARKS_OR_LONG_S),
    "qwen35": (kinds.qwen35, COMPOSED),
    "seed": (kinds.seed, PROSE),
    "deepseek": (kinds.deepseek, PROSE.replace("~", "")),
    "command-r": (kinds.command_r, COMPOSED),
    "tiny aya": (kinds.tiny_aya, re.sub(r"(?<=\d)(?=[^\W\d])|[²³½Ⅷ①ſ]", " ", PROSE)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_tokenizer_json(kind, describe, check, tmp_path):
    make, text = KINDS[kind]
    tokenizer = make()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    check(describe(tokenizer.get_vocab_size() + 5, kind), text, tokenizer.encode(text).ids)


@pytest.fixture
def gemma4(tmp_path):
    """Runs of newlines and spaces are no added tokens, as they are in Gemma 3."""
    write_json(tmp_path, config={"model_type": "gemma4_text"})
    return kinds.converted(**GEMMA)


def save_gemma4(parts, directory, add_bos=True):
    markers = ["<|turn>", "<|channel>", '<|"|>']
    tokenizer = GemmaTokenizer(**parts, add_bos_token=add_bos, extra_special_tokens=markers).backend_tokenizer
    tokenizer.save(str(directory / "tokenizer.json"))
    return tokenizer


def test_gemma4(gemma4, describe, check, tmp_path):
    tokenizer = save_gemma4(gemma4, tmp_path)
    file, text = describe(tokenizer.get_vocab_size()), PROSE + "<|turn>a<|channel> \U0010ffff" + "\n" * 11
    check(file, text, tokenizer.encode(text).ids)
    found = metadata(file)
    types = [TokenType(kind).name for kind in found["token_type"][-3:]]
    assert (found["model"], types) == ("gemma4", ["CONTROL", "USER_DEFINED", "USER_DEFINED"])


def test_gemma4_gets_the_bos_that_its_instruction_models_leave_to_the_template(gemma4, describe, check, tmp_path):
    tokenizer = save_gemma4(gemma4, tmp_path, add_bos=False)
    bos, ids = tokenizer.token_to_id("<bos>"), tokenizer.encode(PROSE).ids
    assert bos not in ids
    check(describe(tokenizer.get_vocab_size()), PROSE, [bos, *ids])


@pytest.mark.parametrize(("listed", "kept"), [([7, 10**6, 5], [7, 5]), ([10**6], None), (None, None)])
def test_suppressed_tokens(listed, kept, gemma4, describe, tmp_path):
    size = save_gemma4(gemma4, tmp_path).get_vocab_size()
    write_json(tmp_path, generation_config={"suppress_tokens": listed})
    file = describe(size)
    assert metadata(file).get("suppress_tokens") == kept
    if kept:  # llama.cpp refuses a file that has any other type
        assert GGUFReader(file).fields["tokenizer.ggml.suppress_tokens"].types[-1].name == "INT32"


@pytest.mark.parametrize(("token", "merges"), [(".\n", [(".", "\n")]), ("\n" * 9, [])], ids=["mixed", "unmerged"])
def test_gemma4_keeps_scores_where_newlines_would_differ(token, merges, gemma4, describe, tmp_path):
    gemma4["vocab"][token] = len(gemma4["vocab"])
    gemma4["merges"] += merges
    assert metadata(describe(save_gemma4(gemma4, tmp_path).get_vocab_size()))["model"] == "llama"


@pytest.mark.parametrize(("pattern", "ignore_merges"), [(GPT4O, True), (TEKKEN, False)], ids=["gpt-4o", "tekken"])
def test_ignore_merges_is_refused_where_it_matters(pattern, ignore_merges, describe, tmp_path):
    split_at(pattern, ignore_merges).save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(ValueError, match=r'merges do not make the token "Ġquick".*ignore_merges'):
        describe(2 * SIZE)


def test_splits_that_drop_text_are_refused(describe, tmp_path):
    tokenizer = kinds.deepseek()
    tokenizer.pre_tokenizer[2] = pre.Split(Regex(kinds.DEEPSEEK[2]), "removed", invert=True)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(ValueError, match="its pre-tokenizer is none"):
        describe(SIZE)


def write_metadata(file, values):
    writer = GGUFWriter(file, "llama")
    adders = {str: writer.add_string, list: writer.add_array, bool: writer.add_bool, int: writer.add_uint32}
    for key, value in values.items():
        adders[type(value)](f"tokenizer.ggml.{key}", value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return file


@pytest.mark.parametrize(
    ("name", "ids"),
    [("glm4", [2, 3, 4]), ("lfm2", [2, 3, 4]), ("chatglm-bpe", [0, 1, 3, 4]), ("minimax-m2", [0, 1, 3, 4])],
)
def test_names_that_other_converters_write(name, ids, print_ids, tmp_path):
    tokens = {"tokens": ["a", "b", "ab", "111", "1", "11"], "merges": ["1 1", "11 1"], "bos_token_id": 0}
    file = write_metadata(tmp_path / "a.gguf", {"model": "gpt2", "pre": name, **tokens})
    assert print_ids("encode", file, stdin=b'["ab1111"]')["ids"] == [ids]


def test_quadratic_pattern_is_metered(describe, print_ids, tmp_path):
    kinds.tiny_aya().save(str(tmp_path / "tokenizer.json"))
    for source in (tmp_path, describe(SIZE)):
        with pytest.raises(ValueError, match="steps for each byte"):
            print_ids("encode", source, stdin=json.dumps(["1" * 10_000 + "a"]).encode())


@pytest.mark.parametrize("repository", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published(repository, describe, check, tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        shutil.copy(hf_hub_download(repository, name), tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    text = PROSE + "".join(AWKWARD[11:])
    check(describe(tokenizer.get_vocab_size()), text, tokenizer.encode(text).ids)


@pytest.mark.parametrize("kind", [GPT2Tokenizer, Qwen2Tokenizer])
def test_vocab_and_merges(kind, describe, check, tmp_path):
    Tokenizer.from_str(kinds.byte_level_json()).model.save(str(tmp_path))
    write_json(tmp_path, tokenizer_config={"tokenizer_class": kind.__name__}, added_tokens={"<tool_call>": SIZE})
    text = COMPOSED + "<tool_call><|endoftext|>"
    check(describe(SIZE + 2), text, kind.from_pretrained(tmp_path).encode(text))


@pytest.mark.parametrize("options", [LLAMA, GEMMA], ids=["llama", "gemma"])
def test_tokenizer_model(options, describe, check, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(kinds.trained(**options))
    text = PROSE.replace(" " * 37, " " * 7) + "<table>"
    original = sentencepiece.SentencePieceProcessor(model_proto=kinds.trained(**options))
    check(describe(SIZE), text, original.encode(text, add_bos=True))


def test_types_and_padding(describe, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(kinds.trained(**GEMMA))
    added = [kinds.token(text, special=False) for text in ("<|tool|>", f"[PAD{SIZE + 3}]", "  ")]
    write_json(tmp_path, tokenizer_config={"added_tokens_decoder": kinds.numbered(SIZE, *added)})
    found = metadata(describe(SIZE + 5))
    types = dict(zip(found["tokens"], found["token_type"], strict=True))
    assert len(types) == len(found["scores"]) == SIZE + 5
    expected = {"<unk>": "UNKNOWN", "<bos>": "CONTROL", "<|tool|>": "CONTROL", "<0x0A>": "BYTE", "▁the": "NORMAL"}
    expected |= {"<table>": "USER_DEFINED", "   ": "USER_DEFINED", f"[PAD{SIZE + 3}]": "USER_DEFINED"}
    assert {text: TokenType(types[text]).name for text in expected} == expected
    assert found["token_type"][-3:] == [TokenType.UNUSED] * 3
    assert len(metadata(describe(SIZE))["tokens"]) == SIZE  # added tokens need no row
    with pytest.raises(ValueError, match="1 of its tokens are outside the model's vocabulary"):
        describe(SIZE - 1)


@pytest.fixture
def chat(tmp_path):
    """A tokenizer of few tokens, whose special ones have the ids 1 to 5."""
    tokenizer = Tokenizer(models.BPE({"a": 0}, []))
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(["<s>", "<|end_of_text|>", "<|eom_id|>", "<|eot_id|>", "<pad>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"config": {"eos_token_id": 2, "pad_token_id": -1, "bos_token_id": 99}}, {"bos": 2, "eos": 2}),
        ({"config": {"bos_token_id": 1, "eos_token_id": [2, 3, 4]}}, {"bos": 1, "eos": 2, "eot": 4, "eom": 3}),
        (
            {
                "tokenizer_config": {"bos_token": "<s>", "eos_token": "<pad>", "pad_token": {"content": "<pad>"}},
                "special_tokens_map": {"eos_token": "<|eot_id|>"},
                "generation_config": {"eos_token_id": [2, 3, 4]},
            },
            {"bos": 1, "eos": 4, "eot": 4, "eom": 3, "padding": 5},
        ),
    ],
)
def test_special_tokens(files, expected, chat, describe):
    write_json(chat, **files)
    found = metadata(describe(6))
    assert {key.removesuffix("_token_id"): id for key, id in found.items() if key.endswith("_token_id")} == expected


def test_chat_templates(chat, describe):
    def templates():
        return {key: value for key, value in metadata(describe(6)).items() if key.startswith("chat_template")}

    assert templates() == {}
    write_json(chat, chat_template={"chat_template": "processor"})
    assert templates() == {"chat_template": "processor"}
    listed = [{"name": "default", "template": "A"}, {"name": "tool-use", "template": "B"}]
    write_json(chat, tokenizer_config={"chat_template": listed})
    assert templates() == {"chat_template": "A", "chat_template.tool_use": "B", "chat_templates": ["tool_use"]}
    write_json(chat, tokenizer_config={"chat_template": 3})
    with pytest.raises(ValueError, match=r'tokenizer_config\.json: "chat_template" must be'):
        templates()
    (chat / "chat_template.jinja").write_bytes(b"C\r\n")
    (chat / "additional_chat_templates").mkdir()
    (chat / "additional_chat_templates/rag.jinja").write_text("D")
    assert templates() == {"chat_template": "C\n", "chat_template.rag": "D", "chat_templates": ["rag"]}


@pytest.mark.parametrize(
    ("make", "part", "value", "words"),
    [
        (kinds.falcon, "pre_tokenizer", pre.ByteLevel(add_prefix_space=True), "its pre-tokenizer is none"),
        (kinds.falcon, "pre_tokenizer", pre.ByteLevel(False, use_regex=False), "its pre-tokenizer is none"),
        (kinds.falcon, "pre_tokenizer", pre.Digits(), "byte-level or has byte fallback"),
        (kinds.falcon, "normalizer", normalizers.Replace("a", "b"), "no normalizer"),
        (kinds.llama2, "pre_tokenizer", pre.Digits(), "cannot normalize or split"),
    ],
)
def test_rules_that_llama_cpp_lacks_are_refused(make, part, value, words, describe, tmp_path):
    tokenizer = make()
    setattr(tokenizer, part, value)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(ValueError, match=rf"tokenizer\.json: GGUF cannot hold this tokenizer: .*{words}"):
        describe(2 * SIZE)


def test_no_tokenizer(describe, print_ids, tmp_path):
    file = describe(10)
    assert metadata(file)["model"] == "no_vocab"
    with pytest.raises(ValueError, match=r"model\.gguf: it holds no tokenizer; token ids in a \.npy"):
        print_ids("encode", file.parent, stdin=b"[]")
    (tmp_path / "tekken.json").touch()
    with pytest.raises(ValueError, match=r"tekken\.json"):
        describe(10)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model": "bert"}, 'model "bert" is not supported'),
        ({"pre": "viking"}, 'pre-tokenizer "viking" is not supported'),
        ({"tokens": [1, 2, 3]}, "a list of strings"),
        ({"token_type": [1]}, "an entry for each token"),
        ({"merges": ["ab"]}, '"a b" strings'),
        ({"merges": ["b a"]}, 'needs the token "ba"'),
        ({"add_bos_token": True, "bos_token_id": 3}, "the id of a token"),
        ({"model": "llama", "scores": [0.5]}, "an entry for each token"),
    ],
)
def test_bad_metadata_is_refused(change, words, print_ids, tmp_path):
    good = {"model": "gpt2", "pre": "gpt-2", "tokens": ["a", "b", "ab"], "merges": ["a b"]}
    write_metadata(tmp_path / "a.gguf", good | change)
    with pytest.raises(ValueError, match=rf"a\.gguf: .*{words}"):
        print_ids("encode", tmp_path / "a.gguf", stdin=b"[]")


MARKERS = ["<|turn|>", "<|over|>"]
LISTINGS = {
    "decoder": lambda own, size: {
        "tokenizer_config": {"added_tokens_decoder": own | kinds.numbered(size, *map(kinds.token, MARKERS))}
    },
    "renamed in the decoder": lambda own, size: {
        "tokenizer_config": {"added_tokens_decoder": own | kinds.numbered(size - 2, *map(kinds.token, MARKERS))}
    },
    "added_tokens.json": lambda own, size: {"added_tokens": {MARKERS[1]: size + 1, MARKERS[0]: size}},
    "special_tokens_map.json": lambda own, size: {"special_tokens_map": {"additional_special_tokens": MARKERS}},
    "extra": lambda own, size: {"tokenizer_config": {"extra_special_tokens": MARKERS}},
}


@pytest.mark.parametrize("model_type", ["qwen2", "mistral"])  # whose classes rebuild the tokenizer, and load it
@pytest.mark.parametrize("listing", LISTINGS)
def test_markers_that_tokenizer_json_lacks(listing, model_type, describe, print_ids, tmp_path):
    tokenizer = kinds.qwen()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    own = {str(i): kinds.token(token.content) for i, token in tokenizer.get_added_tokens_decoder().items()}
    files = LISTINGS[listing](own, tokenizer.get_vocab_size())
    files["tokenizer_config"] = files.get("tokenizer_config", {}) | {"eos_token": MARKERS[1]}
    write_json(tmp_path, config={"model_type": model_type, "eos_token_id": 0}, **files)
    theirs, text = AutoTokenizer.from_pretrained(tmp_path), "<|turn|>user\nHi<|over|> <|endoftext|><|im_start|>"
    file = describe(len(theirs) + 3)
    for source in (tmp_path, file):
        assert print_ids("encode", source, stdin=json.dumps([text]).encode())["ids"] == [theirs.encode(text)]
    written = metadata(file)
    assert written["tokens"][: len(theirs)] == theirs.convert_ids_to_tokens(range(len(theirs)))
    assert written["eos_token_id"] == theirs.eos_token_id


OVERRULED = "granite olmo2 olmo3 minimax_m2 phi3 glm4 glm4_moe ministral ministral3 mistral3 mixtral qwen2 qwen3_5_moe"


@pytest.mark.parametrize("model_type", [*OVERRULED.split(), "llama", "smollm3"])  # the last two are not
def test_classes_that_transformers_overrules(model_type, print_ids, tmp_path):
    kinds.qwen35().save(str(tmp_path / "tokenizer.json"))
    named = "PreTrainedTokenizerFast" if "qwen" in model_type else "GPT2Tokenizer"
    listed = kinds.numbered(SIZE + 1, kinds.token(MARKERS[0]))
    settings = {"tokenizer_class": named, "added_tokens_decoder": listed}
    write_json(tmp_path, config={"model_type": model_type}, tokenizer_config=settings)
    text = "<|turn|>Hi<|endoftext|>"
    expected = AutoTokenizer.from_pretrained(tmp_path).encode(text)
    assert print_ids("encode", tmp_path, stdin=json.dumps([text]).encode())["ids"] == [expected]


def test_stops_that_llama_cpp_does_not_know_get_the_room(describe, tmp_path):
    tokenizer = kinds.qwen()
    tokenizer.add_special_tokens(["<|im_end|>", *MARKERS])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    stops = [tokenizer.token_to_id(token) for token in ["<|im_end|>", *MARKERS, "<|endoftext|>"]]
    write_json(tmp_path, tokenizer_config={"eos_token": "<|im_end|>"}, generation_config={"eos_token_id": stops})
    written = metadata(describe(tokenizer.get_vocab_size()))
    assert {written[f"{role}_token_id"] for role in ("eos", "eot", "eom")} == set(stops[:3])
