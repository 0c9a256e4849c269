"""What is timed, and what comes of it."""

from __future__ import annotations

import dataclasses
import statistics
from dataclasses import dataclass, field

OURS = "keras_vit"
TORCH_PEERS, KERAS_PEERS = ("transformers", "timm"), ("keras_hub", "kimm")
BACKENDS = ("jax", "tensorflow", "torch")


@dataclass(frozen=True)
class Case:
    """One library doing one job. `folder` holds the weights, which every library reads in its own format."""

    library: str
    backend: str
    work: str
    model: str
    size: int
    batch_size: int
    folder: str
    precision: str = "float32"
    torch_compile: bool = False
    batches: int = 1
    cpu_time: bool = False

    @property
    def name(self) -> str:
        return f"{self.library}, {self.backend}"


@dataclass
class Result:
    """A case's measurements. Each dict is keyed by turn; cases that share a turn ran within seconds."""

    case: Case
    device: str = ""
    versions: str = ""
    first_call: float = 0.0
    error: float | None = None
    peak_bytes: int = 0
    rates: dict[int, float] = field(default_factory=dict)
    single_rates: dict[int, float] = field(default_factory=dict)
    matrix_flops: dict[int, float] = field(default_factory=dict)

    @property
    def rate(self) -> float:
        return statistics.median(self.rates.values())

    def to_dict(self) -> dict[str, object]:
        case = dataclasses.asdict(self.case)
        del case["folder"]
        return dataclasses.asdict(self) | {"case": case}


def ratio(own: dict[int, float], other: dict[int, float]) -> float:
    """The median ratio within turns, which a machine's drift cancels from; else the ratio of the medians."""
    if shared := own.keys() & other.keys():
        return statistics.median(own[turn] / other[turn] for turn in shared)
    return statistics.median(own.values()) / statistics.median(other.values())
