"""One tool's result in one setting, and the directory in which finished ones are kept."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, geometric_mean

PEERS = {"autoround": "AutoRound", "gptq": "GPTQ", "awq": "AWQ"}
SAMPLED = "autoround-sampled"  # shows what the text earns, and is no peer as users run it
BASE = ["--effort", "quick", "--polish-steps", "0"]  # of the ablations, which each change one stage
OURS = {
    "rtn": ("RTN", ["--method", "rtn"]),
    "omniquant": ("omniq, paper's method", ["--method", "omniquant", "--effort", "standard"]),
    "quick": ("omniq quick", ["--effort", "quick"]),
    "standard": ("omniq standard", ["--effort", "standard"]),
    "thorough": ("omniq thorough", ["--effort", "thorough"]),
    "base": ("base: quick without polishing", BASE),
    "no-let": ("base without LET", [*BASE, "--no-let"]),
    "no-search": ("base without LWC or the grid search", [*BASE, "--no-lwc"]),
    "no-second-order": ("base without error feedback", [*BASE, "--no-second-order"]),
    "no-fisher": ("base with one-sided feedback", [*BASE, "--fisher-tokens", "0"]),
    "sampling": ("base with sampled text", [*BASE, "--sampled-tokens", "15360"]),
    "rounding": ("base with learned rounding", [*BASE, "--rounding-steps", "48"]),
    "polishing": ("base with polishing", ["--effort", "quick", "--polish-steps", "48"]),
    "fresh": ("base with polishing that moves codes", ["--effort", "quick", "--fresh-tokens", "24576"]),
    "long-rounding": ("base with a long schedule of learned rounding", [*BASE, "--rounding-steps", "256"]),
}
ROWS = "rows-2"  # the number rises when a row's fields change
MEASURED = Path(__file__).with_name("measured")  # a work directory with the peers' rows of docs/results.md
LABELS = PEERS | {SAMPLED: "AutoRound with omniq's sampled text"} | {tool: label for tool, (label, _) in OURS.items()}


@dataclass(frozen=True, order=True)
class Setting:
    """What every tool is given alike. A text is named by its file name and the start of its hash."""

    model: str
    calib: str
    texts: tuple[str, ...]
    nsamples: int
    seqlen: int
    score_windows: int
    score_seqlen: int
    group_size: int
    symmetric: bool
    threads: int
    seed: int
    bits: int
    device: str = "cpu"


@dataclass(frozen=True)
class Score:
    kl: float
    perplexity: float
    reference_perplexity: float


@dataclass(frozen=True)
class Row:
    setting: Setting
    tool: str
    scores: tuple[Score, ...]  # on each of the setting's texts
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    stolen_seconds: float  # for which a virtual machine's host kept the processors waiting
    version: str  # a hash of omniq-calibrate, or of the peers' requirements
    processor: str  # times compare only on the same one

    @property
    def kl(self) -> float:
        return fmean(score.kl for score in self.scores)

    @property
    def perplexity(self) -> float:
        return geometric_mean(score.perplexity for score in self.scores)

    @property
    def reference_perplexity(self) -> float:
        return geometric_mean(score.reference_perplexity for score in self.scores)


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:8]


def name_text(path: Path) -> str:
    return f"{path.name}@{digest(path)}"


def row_path(work: Path, setting: Setting, tool: str) -> Path:
    return work / ROWS / f"{tool}-{hashlib.sha256(repr(setting).encode()).hexdigest()[:16]}.json"


def keep(work: Path, row: Row) -> None:
    path = row_path(work, row.setting, row.tool)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".part").write_text(json.dumps(asdict(row), indent=1))
    path.with_suffix(".part").replace(path)


def read_row(path: Path) -> Row:
    record = json.loads(path.read_text())
    setting = Setting(**record["setting"] | {"texts": tuple(record["setting"]["texts"])})
    return Row(**record | {"setting": setting, "scores": tuple(Score(**score) for score in record["scores"])})


def kept_rows(work: Path) -> list[Row]:
    rows = [read_row(path) for path in (work / ROWS).glob("*.json")]
    return sorted(rows, key=lambda row: (row.setting, list(LABELS).index(row.tool)))
