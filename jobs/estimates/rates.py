"""How fast things are taken to be, and how a store's own jobs have compared with that."""

from collections import Counter
from typing import NamedTuple

from cluster.pool import INLINE
from cluster.store import Store
from jobs.tracking.records import list_records

# One CPU, in a second.
COPIED_BYTES = 1e9  # Read or written, and hashed.
DECODED_WEIGHTS = 400e6
# One connection to S3, and one task's over all of its connections.
REQUEST_SECONDS = 0.03
NETWORK_BYTES = 0.8e9
# Whatever the work.
TASK_SECONDS = 0.03
START_SECONDS = 12  # Ray, and a worker's imports.
RUNTIME_START_SECONDS = {"llama.cpp": 2, "loader": 30, "server": 120}

_JOBS_CONSULTED = 20
_BELIEF_SECONDS = 30  # A stage must have run for about this long before it outweighs the assumed rates.


class Device(NamedTuple):
    """One CPU or one GPU, in a second."""

    flops: float
    memory_bytes: float  # Writing text reads the weights once for each token.
    searched_weights: float  # Four times fewer for a type whose grid is a table, and six for a codebook.
    swept_weights: float  # With error feedback, apart from its matrix products.
    layer_calls: float  # Whatever their size.


DEVICES = {
    "cpu": Device(
        flops=55e9, memory_bytes=10e9, searched_weights=200e6, swept_weights=20e6, layer_calls=10e3
    ),
    "cuda": Device(
        flops=60e12, memory_bytes=1e12, searched_weights=2e9, swept_weights=0.5e9, layer_calls=10e3
    ),
}


class Paces:
    """For each stage, the time that tasks took over the time that the assumed rates gave them."""

    def __init__(self) -> None:
        self._taken, self._expected = Counter[str](), Counter[str]()

    def add(self, stage: str, taken: float, expected: float) -> None:
        self._taken.update({stage: taken})
        self._expected.update({stage: expected})

    def is_measured(self, stage: str) -> bool:
        return self._expected[stage] > 0

    def of(self, stage: str) -> float:
        return (self._taken[stage] + _BELIEF_SECONDS) / (self._expected[stage] + _BELIEF_SECONDS)


def measured_paces(store: Store, device: str, address: str | None) -> Paces:
    """From the newest jobs that ran on the same kind of device, and on the same cluster or on none."""
    paces, here = Paces(), (None, INLINE)
    for record in list_records(store, _JOBS_CONSULTED)[0]:
        if record.device == device and (
            record.address == address or (record.address in here and address in here)
        ):
            for name, stage in record.stages.items():
                if stage.expected_seconds:
                    paces.add(name, stage.task_seconds, stage.expected_seconds)
    return paces
