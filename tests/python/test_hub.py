"""Which files of a model are found or fetched, and how they lie in the cache."""

import json
import os
from pathlib import Path

import pytest
from mock_hub import DATA, INDEX, REPO, WANTED, WEIGHTS, contents, tag_of


def test_a_directory_is_itself(locate, hub, tmp_path):
    (tmp_path / REPO).mkdir(parents=True)
    (tmp_path / REPO / "config.json").write_text("{}")
    result = locate(REPO)
    assert (result.text, result.checked) == (REPO, [True])
    locate(REPO, "--revision", "v1", expect="input", saying="--revision is for models on the hub")
    assert not hub.requests


def test_wrong_paths_are_refused_without_the_network(locate, hub, tmp_path):
    (tmp_path / "dir").mkdir()
    (tmp_path / "dir" / WEIGHTS).touch()
    (tmp_path / "dir/broken").symlink_to("nothing")
    (tmp_path / "a.gguf").touch()
    locate(f"dir/{WEIGHTS}", expect="input", saying="pass the directory that holds config.json and the weights (dir/)")
    locate("a.gguf", expect="input", saying="is a GGUF file")
    for name in ["", "gpt2", "./tiny", "../tiny", "~/tiny", "a/b/c", "a/b/", "a/b c", "a--b/c", "dir/broken"]:
        locate(name, expect="input", saying="No such file or directory; pass a model directory")
    locate(REPO, "--revision", "../up", expect="input", saying="--revision")
    locate(REPO, HF_ENDPOINT="127.0.0.1", expect="input", saying="HF_ENDPOINT")
    assert not hub.requests


def test_gguf_is_a_model_only_where_it_is_accepted(locate, hub, tmp_path):
    (tmp_path / "dir").mkdir()
    (tmp_path / "dir/model.gguf").touch()
    (tmp_path / "a.GGUF").touch()
    for name in ["a.GGUF", "dir", "dir/model.gguf"]:
        assert locate(name, "--accept", "gguf").text == name
        locate(name, expect="input", saying="GGUF file; pass the directory or the hub name")
        locate(name, "--accept", "gguf", "--revision", "v1", expect="input", saying="leave it out")
    assert not hub.requests


def test_downloads_what_is_needed_once(locate, hub, folder):
    result = locate(REPO, HF_ENDPOINT=hub.endpoint + "/")
    assert Path(result.text) == folder / "snapshots" / hub.commit
    assert contents(result.text) == WANTED
    assert os.readlink(f"{result.text}/{WEIGHTS}") == f"../../blobs/{tag_of(WEIGHTS, DATA)}"
    assert (folder / "refs/main").read_text() == hub.commit
    assert (result.checked, result.notes, result.stages[f"downloading {WEIGHTS}"]) == ([True], [], 1)
    hub.requests.clear()
    assert locate(REPO).text == locate(str(folder)).text == result.text
    assert len(hub.requests) == 1


def test_revisions_share_blobs(locate, hub, folder):
    first = locate(REPO).text
    hub.commit = "b" * 40
    second = locate(REPO, "--revision", "refs/pr/1").text
    assert second != first and contents(second) == WANTED and len(hub.weight_requests()) == 1
    assert locate(str(folder), "--revision", "refs/pr/1").text == second
    assert locate(REPO, "--revision", "a" * 40, HF_HUB_OFFLINE="1").text == first
    locate(str(folder), "--revision", "v9", expect="input", saying="no snapshot of revision v9")


def test_a_deleted_blob_is_fetched_again(locate, folder):
    locate(REPO)
    (folder / "blobs" / tag_of(WEIGHTS, DATA)).unlink()
    assert contents(locate(REPO).text) == WANTED


@pytest.mark.parametrize(
    ("variable", "rest"),
    [("HF_HUB_CACHE", ""), ("HUGGINGFACE_HUB_CACHE", ""), ("HF_HOME", "hub"), ("XDG_CACHE_HOME", "huggingface/hub")],
)
def test_the_cache_can_be_moved(locate, tmp_path, variable, rest):
    assert Path(locate(REPO, **{variable: "~/moved"}).text).parents[2] == tmp_path / "moved" / rest
    (tmp_path / "file").touch()
    locate(REPO, **{variable: "~/file"}, expect="io", saying="HF_HOME chooses")


def test_only_the_shards_in_the_index_are_fetched(locate, hub):
    hub.shard("1.safetensors", "2.safetensors", "1.safetensors")
    hub.files |= {"1.safetensors": b"1", "2.safetensors": b"2", "stale.safetensors": b"3"}
    snapshot = Path(locate(REPO).text)
    assert sorted(path.name for path in snapshot.glob("*.safetensors")) == ["1.safetensors", "2.safetensors"]
    locate(REPO, HF_HUB_OFFLINE="1")
    (snapshot / "2.safetensors").unlink()
    locate(REPO, HF_HUB_OFFLINE="1", expect="input", saying="lacks 2.safetensors")


def test_bin_weights_are_fetched_only_for_want_of_safetensors(locate, hub):
    del hub.files[WEIGHTS]
    hub.files |= {"training_args.bin": b"1", "1.bin": b"2", "stale.bin": b"3"}
    hub.files["pytorch_model.bin.index.json"] = json.dumps({"weight_map": {"t": "1.bin"}}).encode()

    def fetched_weights(commit):
        hub.commit = commit * 40
        snapshot = locate(REPO).text
        assert locate(REPO, HF_HUB_OFFLINE="1").text == snapshot
        return set(contents(snapshot)) - set(WANTED)

    assert fetched_weights("a") == {"pytorch_model.bin"}
    hub.files[INDEX] = json.dumps({"weight_map": {"t": "consolidated.safetensors"}}).encode()
    assert fetched_weights("b") == {INDEX, "consolidated.safetensors"}
    del hub.files[INDEX], hub.files["pytorch_model.bin"]
    assert fetched_weights("c") == {"pytorch_model.bin.index.json", "1.bin"}
    Path(locate(REPO).text, "1.bin").unlink()
    locate(REPO, HF_HUB_OFFLINE="1", expect="input", saying="lacks 1.bin")


@pytest.mark.parametrize(
    ("shards", "words"),
    [
        (["../LICENSE"], "not a file of the model"),
        (["/LICENSE"], "not a file of the model"),
        (["gone"], "lacks gone"),
        (["*"], "lacks *"),
        ([str(number) for number in range(4096)], "more than 4096 shards"),
    ],
)
def test_a_bad_index_costs_no_weights(locate, hub, shards, words):
    hub.shard("consolidated.safetensors", *shards)
    locate(REPO, expect="input", saying=words)
    assert not hub.weight_requests()


def test_a_listing_cannot_name_a_file_outside_the_snapshot(locate, hub, tmp_path):
    climbs = ["../" * 6 + "LICENSE", "additional_chat_templates/../../a.jinja", f"{tmp_path}/LICENSE", "LICENSE/.."]
    hub.files |= dict.fromkeys(climbs, b"outside")
    assert contents(locate(REPO).text) == WANTED
    assert b"outside" not in contents(tmp_path).values()


def test_a_refused_config_costs_nothing_more(locate, hub, folder):
    locate(REPO, "--refuse-config", "unknown family", expect="unsupported", saying="unknown family")
    assert list(contents(folder / "snapshots" / hub.commit)) == ["config.json"]


def test_what_is_missing_is_explained(locate, hub, tmp_path):
    locate("models/tyop", expect="input", saying="models/tyop is neither a directory here nor a model")
    locate(REPO, "--revision", "v9", expect="input", saying="has no revision v9")
    del hub.files["config.json"]
    locate(REPO, expect="input", saying="has no config.json")
    del hub.files[WEIGHTS], hub.files["pytorch_model.bin"]
    locate(REPO, expect="input", saying="has no weights that omniq reads")
    assert not list(tmp_path.iterdir())


def test_links_can_be_done_without(locate, hub, folder):
    linked = locate(REPO).text
    hub.commit, hub.files["README.md"] = "b" * 40, b"newer"
    plain = locate(REPO, HF_HUB_DISABLE_SYMLINKS="1", HF_HUB_USER_AGENT_ORIGIN="partner").text
    assert contents(linked) == WANTED and contents(plain) == WANTED | {"README.md": b"newer"}
    assert not any(path.is_symlink() for path in Path(plain).rglob("*"))
    assert len(list(folder.glob("blobs/*"))) == len(WANTED)
    assert hub.requests[-1].headers["User-Agent"].endswith("; origin/partner")


@pytest.mark.parametrize("umask", [0o002, 0o022])
def test_blobs_follow_the_umask_and_locks_are_the_groups(locate, hub, folder, umask):
    locate(REPO, "--cancel-in", f"downloading {WEIGHTS}", "--cancel-from", "0.01", umask=0o077, expect="cancelled")
    weights = Path(locate(REPO, umask=umask).text, WEIGHTS)
    assert weights.stat().st_mode & 0o777 == 0o666 & ~umask
    assert {lock.stat().st_mode & 0o777 for lock in folder.parent.glob(".locks/*/*")} == {0o664}


def test_the_weights_that_the_config_names_are_fetched(locate, hub):
    hub.files["config.json"] = b'{"transformers_weights": "ft*.safetensors"}'
    locate(REPO, expect="input", saying="lacks ft*.safetensors, which its config.json names")
    hub.files["ft*.safetensors"] = b"tuned"
    snapshot = Path(locate(REPO).text)
    assert [path.name for path in snapshot.glob("*.safetensors")] == ["ft*.safetensors"]
    locate(REPO, HF_HUB_OFFLINE="1")
    (snapshot / "ft*.safetensors").rename(snapshot / WEIGHTS)
    locate(REPO, HF_HUB_OFFLINE="1", expect="input", saying="lacks ft*.safetensors")


ADAPTER = {
    "adapter_config.json": json.dumps({"base_model_name_or_path": REPO}).encode(),
    "adapter_model.safetensors": b"a",
}


def test_an_adapter_beside_the_weights_is_fetched_or_missed(locate, hub):
    hub.files |= ADAPTER
    snapshot = Path(locate(REPO).text)
    assert contents(snapshot) == WANTED | ADAPTER
    for name in ADAPTER:
        (snapshot / name).unlink()
        locate(REPO, HF_HUB_OFFLINE="1", expect="input", saying="adapter")
        locate(REPO)


def test_an_adapter_alone_brings_its_base(locate, hub, folder):
    hub.other_repos = {REPO: list(hub.files), "acme/lora": [*ADAPTER, "config.json"]}
    hub.files |= ADAPTER
    result = locate("acme/lora")
    assert set(contents(result.text)) == {*ADAPTER, "config.json"} and result.checked == [True]
    assert contents(folder / "snapshots" / hub.commit) == WANTED
    assert locate("acme/lora", HF_HUB_OFFLINE="1").text == result.text


def test_huggingface_hub_reads_our_cache(locate, run_client):
    snapshot = locate(REPO).text
    code = f"""
print(hf.snapshot_download('{REPO}'), hf.hf_hub_download('{REPO}', '{WEIGHTS}'))
cache = hf.scan_cache_dir()
print(len(cache.warnings), cache.size_on_disk)"""
    size = sum(len(data) for data in WANTED.values())
    assert run_client(code, HF_HUB_OFFLINE="1") == [snapshot, f"{snapshot}/{WEIGHTS}", "0", str(size)]


def test_we_reuse_the_cache_of_huggingface_hub(locate, run_client, hub):
    hub.storage = hub.storage.replace("127.0.0.1", "localhost")  # that client tells hosts apart by name alone
    run_client(f"for name in 'config.json', '{WEIGHTS}': hf.hf_hub_download('{REPO}', name)")
    hub.requests.clear()
    assert set(contents(locate(REPO, HF_HUB_OFFLINE="1").text)) == {"config.json", WEIGHTS}
    assert contents(locate(REPO).text) == WANTED
    assert not hub.weight_requests()
