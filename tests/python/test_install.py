"""What `meson install` gives, used from another place than it was built for."""

import json
import re
import subprocess

import pytest
from programs import weights

COMMANDS = ["omniq-calibrate", "omniq-eval", "omniq-export", "omniq-sweep"]


def run(*command, **environment):
    environment = {"PATH": "/usr/bin:/bin", "OMP_NUM_THREADS": "1"} | {k: str(v) for k, v in environment.items()}
    return subprocess.run(command, capture_output=True, text=True, env=environment, cwd="/")


@pytest.fixture(scope="module")
def prefix(build_dir, tmp_path_factory):
    root = tmp_path_factory.mktemp("installed")
    subprocess.run(["meson", "install", "-C", build_dir, "--no-rebuild", "--quiet", "--destdir", root], check=True)
    return next(root.rglob("bin")).parent


def test_the_example_builds_with_pkg_config_and_gives_the_commands_model(prefix, tiny, tmp_path):
    library = next(prefix.rglob("libomniq.so")).parent
    flags = run(
        "pkg-config",
        f"--define-variable=prefix={prefix}",
        "--cflags",
        "--libs",
        "omniq",
        PKG_CONFIG_PATH=library / "pkgconfig",
    )
    source = prefix / "share/doc/omniq/examples/calibrate.c"
    built = run(
        "cc", "-std=c99", "-Wall", "-Wextra", "-Werror", source, *flags.stdout.split(), "-o", tmp_path / "example"
    )
    assert built.returncode == 0, built.stderr
    done = run(
        tmp_path / "example",
        tiny,
        tmp_path / "a",
        tiny / "tokens.npy",
        LD_LIBRARY_PATH=library,
        CUDA_VISIBLE_DEVICES="",
    )
    assert json.loads(done.stdout)["wbits"] == 4
    assert ("has no CUDA back end" in done.stderr) == (not (library / "omniq/omniq-cuda.so").exists())
    run(prefix / "bin/omniq-calibrate", tiny, "-o", tmp_path / "b", "--calib", tiny / "tokens.npy", "--device", "cpu")
    assert weights(tmp_path / "a") == weights(tmp_path / "b") != b""


def test_the_library_exports_just_what_the_header_declares(prefix):
    declared = set(re.findall(r"^\w[\w *]+ \*?(oq_\w+)\(", (prefix / "include/omniq.h").read_text(), re.M))
    exported = run("nm", "-D", "--defined-only", "--format=just-symbols", next(prefix.rglob("libomniq.so"))).stdout
    assert set(exported.split()) == declared and "oq_sweep" in declared


def test_the_commands_find_their_modules(prefix, tiny):
    for module, flags, variables in [("cuda", ["--device", "cuda"], {}), ("mpi", [], {"PMI_SIZE": 2})]:
        done = run(
            prefix / "bin/omniq-calibrate", tiny, "--dry-run", "--calib", tiny / "tokens.npy", *flags, **variables
        )
        assert ("this build has no" in done.stderr) == (not list(prefix.rglob(f"omniq-{module}.so")))
    for name in "calibration.txt.gz", "calibration-long.txt.gz":
        assert (prefix / "share/omniq" / name).stat().st_size > 50_000


@pytest.mark.parametrize("name", COMMANDS)
def test_the_manual_page_and_the_completions_know_every_flag(prefix, name):
    flags = set(re.findall(r"--[a-z][a-z-]+", run(prefix / "bin" / name, "--help").stdout))
    page = run("groff", "-man", "-ww", "-rHY=0", "-Tascii", "-P-cbou", prefix / f"share/man/man1/{name}.1")
    assert page.stderr == "" and flags <= set(re.findall(r"--[a-z][a-z-]+", page.stdout))
    script = f'source "$0"; _{name} {name} "$1" "$2"; echo "${{COMPREPLY[@]}}"'
    bash = prefix / f"share/bash-completion/completions/{name}.bash"
    assert flags <= set(run("bash", "-c", script, bash, "--", name).stdout.split())
    assert run("bash", "-c", script, bash, "c", "--device").stdout.split() == ["cpu", "cuda"]
    for file in (f"zsh/site-functions/_{name}", f"fish/vendor_completions.d/{name}.fish"):
        assert all(flag[2:] in (prefix / "share" / file).read_text() for flag in flags)


@pytest.mark.parametrize("name", COMMANDS)
def test_libraries_get_the_c_librarys_regcomp(prefix, name):
    """Oniguruma's has other flags and another layout, and the first library that has a symbol provides it."""
    needed = run("readelf", "--dynamic", prefix / "bin" / name).stdout
    assert needed.index("[libc.so") < needed.index("[libonig.so")
