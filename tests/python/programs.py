"""Runs omniq's commands as a user would."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any


class Omniq:
    def __init__(self, build: Path, device: str = "cpu", environment: dict[str, str] | None = None):
        self.build = build
        self.device = device
        self.environment = os.environ | (environment or {})

    def command(self, tool: str, *arguments: object) -> list[str]:
        return [str(self.build / "tools" / f"omniq-{tool}"), "--device", self.device, *map(str, arguments)]

    def run(self, tool: str, *arguments: object, **options: Any) -> subprocess.CompletedProcess[str]:
        command = self.command(tool, *arguments)
        return subprocess.run(command, capture_output=True, text=True, env=self.environment, timeout=900, **options)

    def result(self, tool: str, *arguments: object) -> Any:
        done = self.run(tool, "--json", *arguments)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def calibrate(self, model: Path, output: Path, *flags: object) -> Any:
        """Calibrates on the tokens.npy that test models come with."""
        return self.result("calibrate", model, "-o", output, "--calib", model / "tokens.npy", *flags)

    def tiny_model(self, directory: Path, *family: str) -> Path:
        subprocess.run([self.build / "tests" / "make-tiny-model", directory, *family], check=True)
        return directory


def weights(output: Path) -> bytes:
    return b"".join(file.read_bytes() for file in sorted(output.glob("model*")))
