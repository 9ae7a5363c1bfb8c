"""pytorch_model.bin as PyTorch writes it gives the same output as safetensors, and nothing in it is run."""

import collections
import io
import json
import pickle
import shutil
import zipfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from huggingface_hub import save_torch_state_dict
from mock_hub import REPO
from programs import Omniq
from reference_models import load, make_model

BIN = "pytorch_model.bin"
LEGACY = {"_use_new_zipfile_serialization": False}
MODELS = {
    "llama": ("llama", torch.bfloat16, {}),
    "tied llama": ("llama", torch.float16, {"tie_word_embeddings": True}),
    "gpt2": ("gpt2", torch.float32, {}),
}
RTN = ("--method", "rtn", "--group-size", 32)


def written(output):
    """Without the report and the card, which name the source."""
    return {p.name: p.read_bytes() for p in output.iterdir() if p.name not in ("omniq-report.json", "README.md")}


class Original:
    """A model in safetensors, and what omniq makes of it."""

    def __init__(self, omniq, directory, family, dtype, settings):
        self.directory = make_model(directory / "model", family, dtype, **settings)
        self.model = load(self.directory, dtype)
        omniq.calibrate(self.directory, directory / "out", *RTN)
        self.output = written(directory / "out")

    def without_weights(self, directory):
        return shutil.copytree(self.directory, directory, ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.fixture(scope="module")
def originals(omniq, tmp_path_factory):
    return {name: Original(omniq, tmp_path_factory.mktemp("original"), *how) for name, how in MODELS.items()}


def repack(path, compression=zipfile.ZIP_STORED, changes=None):
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as source, zipfile.ZipFile(path, "w", compression) as target:
        target.comment = b"packed again"
        for name in source.namelist():
            target.writestr(name, (changes or {}).get(name.split("/", 1)[1], source.read(name)))


def save_plain(model, path, **options):
    torch.save(model.state_dict(), path, **options)


def save_zip64(model, path):
    save_plain(model, path)
    with patch.object(zipfile, "ZIP64_LIMIT", 1000):
        repack(path)


def save_without_checksums(model, path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        save_plain(model, path)


def save_sharded(model, path):
    save_torch_state_dict(model.state_dict(), path.parent, max_shard_size="50KB", safe_serialization=False)
    assert len(list(path.parent.glob("pytorch_model-*.bin"))) > 2


def save_parameters(model, path):
    parameters = {name: torch.nn.Parameter(value.data) for name, value in model.named_parameters()}
    next(iter(parameters.values())).remark = {"scale": 0.5, "seed": 2**70}
    torch.save(parameters, path)


def save_one_storage(model, path):
    state = model.state_dict()
    pieces = torch.cat([value.flatten() for value in state.values()]).split([value.numel() for value in state.values()])
    torch.save({name: piece.view_as(state[name]) for name, piece in zip(state, pieces, strict=True)}, path)


def save_strided(model, path, **options):
    def scattered(value):
        return value.T.contiguous().T if value.ndim == 2 else torch.stack([-value, value], 1)[:, 1]

    state = {name: scattered(value) for name, value in model.state_dict().items()}
    assert not any(value.is_contiguous() for value in state.values())
    torch.save(state, path, **options)


def save_like_python_2(model, path):
    class Pairs:
        def __reduce__(self):
            return collections.OrderedDict, ([list(pair) for pair in model.state_dict().items()],)

    torch.save(Pairs(), path, **LEGACY)


WRITERS = {
    "zip": save_plain,
    "legacy": partial(save_plain, **LEGACY),
    "sharded": save_sharded,
    "strided": save_strided,
}
RARER_WRITERS = {
    "zip64": save_zip64,
    "no checksums": save_without_checksums,
    "parameters": save_parameters,
    "one storage": save_one_storage,
    "python 2": save_like_python_2,
    "legacy strided": partial(save_strided, **LEGACY),
    **{f"protocol {n}": partial(save_plain, pickle_protocol=n) for n in (3, 4, 5)},
    **{f"legacy protocol {n}": partial(save_plain, pickle_protocol=n, **LEGACY) for n in (3, 4, 5)},
}


@pytest.fixture
def same_output(omniq, tmp_path):
    def check(original, model):
        omniq.calibrate(model, tmp_path / "out", *RTN)
        assert written(tmp_path / "out") == original.output

    return check


@pytest.mark.parametrize(
    ("name", "writer"),
    [(name, writer) for name in MODELS for writer in WRITERS] + [("llama", w) for w in RARER_WRITERS],
)
def test_the_output_equals_that_of_safetensors(originals, same_output, tmp_path, name, writer):
    model = originals[name].without_weights(tmp_path / "model")
    (WRITERS | RARER_WRITERS)[writer](originals[name].model, model / BIN)
    same_output(originals[name], model)


def test_an_early_gpt2_checkpoint(originals, same_output, tmp_path):
    """Those have no prefix and no head, transposed strides, and masks among the weights."""
    model = originals["gpt2"].without_weights(tmp_path / "model")
    state = originals["gpt2"].model.transformer.state_dict()
    state |= {name: value.T.contiguous().T for name, value in state.items() if ".c_" in name and value.ndim == 2}
    for block, dtype in enumerate([torch.uint8, torch.bool]):
        state[f"h.{block}.attn.bias"] = torch.ones(1, 1, 48, 48, dtype=dtype).tril()
        state[f"h.{block}.attn.masked_bias"] = torch.tensor(-1e4)
    torch.save(state, model / BIN, **LEGACY)
    same_output(originals["gpt2"], model)


def test_safetensors_wins(originals, same_output, tmp_path):
    model = shutil.copytree(originals["llama"].directory, tmp_path / "model")
    (model / BIN).write_text("never opened")
    same_output(originals["llama"], model)


def test_safetensors_shards_under_the_older_index(originals, same_output, tmp_path):
    model = shutil.copytree(originals["llama"].directory, tmp_path / "model")
    (model / "model.safetensors").rename(model / "shard.safetensors")
    index = {"weight_map": dict.fromkeys(originals["llama"].model.state_dict(), "shard.safetensors")}
    (model / f"{BIN}.index.json").write_text(json.dumps(index))
    same_output(originals["llama"], model)


@pytest.mark.parametrize("writer", ["legacy", "sharded"])
def test_from_the_hub_and_from_its_cache(originals, build_dir, hub, environment, folder, tmp_path, writer):
    original = originals["gpt2"]
    model = original.without_weights(tmp_path / "model")
    WRITERS[writer](original.model, model / BIN)
    hub.files = {path.name: path.read_bytes() for path in model.iterdir()}
    omniq = Omniq(build_dir)
    omniq.environment = environment
    snapshot = folder / "snapshots" / hub.commit
    for i, name in enumerate([REPO, folder, snapshot]):
        omniq.result("calibrate", name, "-o", tmp_path / f"out{i}", "--calib", model / "tokens.npy", *RTN)
        assert written(tmp_path / f"out{i}") == original.output
        hub.stop()
    assert {path.is_symlink() for path in snapshot.iterdir()} == {True}


@pytest.fixture
def refused(omniq, originals, tmp_path):
    """Is given a function that writes the file."""

    def check(write, *words):
        model = originals["llama"].without_weights(tmp_path / "model")
        write(model / BIN)
        done = omniq.run("calibrate", model, "-o", tmp_path / "out", "--calib", model / "tokens.npy")
        assert (done.returncode, done.stdout) == (2, ""), done.stderr
        [message] = done.stderr.splitlines()
        assert all(word in message for word in (BIN, *words)), message
        assert list(tmp_path.iterdir()) == [model]

    return check


def leave_marker(path):
    Path(path).touch()


def save_bare_pickle(value, path, protocol):
    path.write_bytes(pickle.dumps(value, protocol))


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        partial(torch.save, pickle_protocol=4),
        partial(torch.save, **LEGACY),
        partial(save_bare_pickle, protocol=0),
        partial(save_bare_pickle, protocol=5),
    ],
)
def test_a_callable_is_refused_by_name_and_not_called(refused, tmp_path, save):
    marker = tmp_path / "marker"

    class Call:
        def __reduce__(self):
            return leave_marker, (str(marker),)

    refused(partial(save, Call()), f"{__name__}.leave_marker")
    assert not marker.exists()
    pickle.loads(pickle.dumps(Call()))
    assert marker.exists(), "Python itself would have called it"


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (torch.nn.Linear(2, 2), "torch.nn.modules.linear.Linear"),
        ({"model": {"w": torch.ones(2)}, "epoch": 3}, '"model" is not a plain tensor'),
        ({"w": torch.ones(2).to(torch.float8_e4m3fn)}, "_rebuild_tensor_v3"),
        ({"w": torch.ones(2)._neg_view()}, "negated"),
        (torch.ones(2), "no dictionary"),
    ],
    ids=["module", "training state", "fp8", "negated", "tensor"],
)
def test_what_is_not_a_state_dict_is_refused(refused, value, words):
    refused(partial(torch.save, value), words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (partial(repack, compression=zipfile.ZIP_DEFLATED), "compressed"),
        (partial(repack, changes={"byteorder": b"big"}), "big-endian"),
        (partial(repack, changes={"data/3": b""}), "wrong size"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1000]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"lm_head", b"lm_hexd")), "checksum"),
        (lambda path: path.write_text(f"version https://git-lfs.github.com/spec/v1\nsize {10**9}\n"), "git lfs pull"),
    ],
)
def test_an_unusable_archive_is_refused(originals, refused, change, words):
    def write(path):
        save_plain(originals["llama"].model, path)
        change(path)

    refused(write, words)
