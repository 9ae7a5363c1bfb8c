"""Downloads that are refused for a while, damaged, interrupted or shared."""

import fcntl
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from itertools import pairwise

import pytest
from mock_hub import DATA, REPO, WANTED, WEIGHTS, contents, tag_of


def test_an_endless_listing_is_refused(locate, hub):
    hub.listing_refusals = [(200, {}, b" " * ((64 << 20) + 1))]
    locate(REPO, expect="io", saying="too long to be a list of files")


def test_a_busy_server_is_asked_again_after_ever_longer_pauses(locate, hub):
    hub.listing_refusals = [(429,), (503,)]
    result = locate(REPO)
    assert contents(result.text) == WANTED and len(result.notes) == 2
    pauses = [later.time - earlier.time for earlier, later in pairwise(hub.requests[:3])]
    assert all(pause >= least for pause, least in zip(pauses, [1, 2], strict=True))


@pytest.mark.parametrize(
    ("code", "headers", "seconds"),
    [
        (429, {"RateLimit": '"api";r=0;t=300', "Retry-After": 9}, [301]),
        (429, {"ratelimit": '"pages"; r=7; t=900, "api"; r = 0; t = 55'}, [56]),
        (429, {"RateLimit": '"api";r=5;t=300', "Retry-After": 9}, [10]),
        (429, {"RateLimit": '"api";r=5;t=300'}, [1]),
        (503, {"RateLimit": '"api";r=0;t=300', "Retry-After": 120}, [121]),
        (503, {"Retry-After": "a date"}, range(3500, 3602)),
        (408, {"Retry-After": "-5"}, [1]),
    ],
)
def test_the_wait_that_a_server_asks_for_is_announced_and_can_be_cancelled(locate, hub, code, headers, seconds):
    if headers.get("Retry-After") == "a date":
        headers = {"Retry-After": formatdate(time.time() + 3600, usegmt=True)}
    hub.listing_refusals = [(code, headers)]
    (note,) = locate(REPO, "--cancel-after", "trying again", expect="cancelled").notes
    assert f"HTTP status {code}" in note and int(note.split("trying again in ")[1].split()[0]) in seconds
    assert len(hub.requests) == 1


def test_rate_limits_on_files_are_waited_out(locate, hub):
    hub.file_refusals = {"HEAD": [(429, {"RateLimit": '"resolvers";r=0;t=1'})], "GET": [(429, {"Retry-After": 1})]}
    assert contents(locate(REPO).text) == WANTED
    for method in hub.file_refusals:
        first, second = (r.time for r in hub.requests if r.method == method and r.path.endswith(f"/{WEIGHTS}"))
        assert second - first >= 2


def test_a_rate_limit_that_lasts_is_reported_after_five_retries(locate, hub):
    hub.listing_refusals = [(429, {"Retry-After": 0})] * 7
    locate(REPO, expect="io", saying="too many requests")
    assert len(hub.requests) == 6


def test_a_busy_or_silent_hub_is_not_waited_for_if_the_cache_will_do(locate, hub):
    snapshot = locate(REPO).text
    hub.listing_refusals = [(429, {"Retry-After": 300})]
    for stalls, cause in (False, "429"), (True, "Timeout"):
        hub.listing_stalls = stalls
        result = locate(REPO, HF_HUB_ETAG_TIMEOUT="1")
        (note,) = result.notes
        assert result.text == snapshot and note.startswith("note: ") and cause in note and "127.0.0.1" not in note


def test_the_cache_serves_when_the_hub_cannot(locate, hub):
    locate(REPO, HF_HUB_OFFLINE="True", expect="input", saying="unset HF_HUB_OFFLINE")
    assert not hub.requests
    snapshot = locate(REPO).text
    hub.stop()
    offline, down = locate(REPO, HF_HUB_OFFLINE="1"), locate(REPO)
    assert offline.text == down.text == snapshot and offline.checked == down.checked == [True]
    assert not offline.notes and len(down.notes) == 1 and "using the cached copy" in down.notes[0]
    assert not locate("acme/other", expect="input", saying="cannot be reached").notes


@pytest.mark.parametrize(
    ("faults", "ranges"),
    [
        (["cut"] * 4, [None, "bytes=1000-", "bytes=2000-", "bytes=3000-", "bytes=4000-"]),
        (["cut", "no ranges"], [None, "bytes=1000-"]),
        (["corrupt"], [None, None]),
        (["stall"], [None, None]),
    ],
)
def test_a_bad_transfer_is_recovered(locate, hub, faults, ranges):
    hub.faults = list(faults)
    assert contents(locate(REPO, HF_HUB_DOWNLOAD_TIMEOUT="1").text) == WANTED
    assert [request.headers["Range"] for request in hub.weight_requests()] == ranges


@pytest.mark.parametrize(
    ("faults", "words"), [(["corrupt"] * 2, "wrong checksum"), (["busy"] * 4, "503"), (["long"], "more than")]
)
def test_a_failed_update_leaves_the_old_snapshot_in_use(locate, hub, folder, faults, words):
    old = locate(REPO).text
    hub.commit, hub.files[WEIGHTS], hub.faults = "b" * 40, DATA[1:], list(faults)
    locate(REPO, expect="io", saying=words)
    assert not hub.faults and not (folder / "snapshots" / hub.commit / WEIGHTS).exists()
    assert locate(REPO, HF_HUB_OFFLINE="1").text == old


def test_tags_and_commits_are_checked(locate, hub):
    hub.tags = {"config.json": "0" * 40}
    locate(REPO, expect="io", saying="config.json of acme/tiny arrived twice with the wrong checksum")
    hub.tags = {"config.json": "../../outside"}
    locate(REPO, expect="io", saying="no usable ETag")
    hub.tags = {"config.json": "mirror-1"}
    assert "only its size was checked" in locate(REPO).notes[0]
    hub.commit = "../outside"
    locate(REPO, "--revision", "refs/pr/1", expect="io", saying="not a list of files")


def test_a_cancelled_download_resumes(locate, hub, folder):
    locate(REPO, "--cancel-in", f"downloading {WEIGHTS}", "--cancel-from", "0.01", expect="cancelled")
    kept = next(folder.glob("blobs/*.incomplete")).stat().st_size
    assert contents(locate(REPO).text) == WANTED
    assert [request.headers["Range"] for request in hub.weight_requests()] in ([None, f"bytes={kept}-"], [None])
    assert kept >= len(DATA) // 100 and not list(folder.glob("blobs/*.incomplete"))


def test_two_processes_share_one_download(locate, hub):
    hub.faults = ["slow"]
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(locate, [REPO] * 3))
    assert all(contents(result.text) == WANTED for result in results)
    assert len(hub.weight_requests()) == 1


def test_processes_that_cannot_lock_do_not_share_a_file(locate, hub, folder):
    (folder / "blobs").mkdir(parents=True)
    (folder.parent / ".locks").touch()
    tag = tag_of(WEIGHTS, DATA)
    others = [folder / "blobs" / f"{tag}{name}.incomplete" for name in ["", ".12345678", ".0000abcd-99999999-0"]]
    for path in others:
        path.write_bytes(b"being written elsewhere")
    growing = []
    hub.faults = [threading.Barrier(3, lambda: growing.extend(folder.glob(f"blobs/{tag}.*")))] * 3
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(locate, [REPO] * 3))
    assert all(contents(result.text) == WANTED for result in results) and len(growing) == 6
    assert {path: path.read_bytes() for path in folder.glob("blobs/*.incomplete")} == dict.fromkeys(
        others, b"being written elsewhere"
    )


def test_a_killed_download_resumes(locate, hub, folder, build_dir, environment):
    hub.faults = ["cut", "stall"]
    with subprocess.Popen([build_dir / "tests/hub/locate_driver", REPO], env=environment) as process:
        while hub.faults and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL and contents(locate(REPO).text) == WANTED
    assert hub.weight_requests()[-1].headers["Range"] == "bytes=1000-" and not list(folder.glob("blobs/*.incomplete"))


def test_waiting_for_a_lock_can_be_cancelled(locate, folder):
    lock = folder.parent / ".locks" / folder.name / f"{tag_of(WEIGHTS, DATA)}.lock"
    lock.parent.mkdir(parents=True)
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        locate(REPO, "--cancel-in", f"waiting for another download of {WEIGHTS}", expect="cancelled")
