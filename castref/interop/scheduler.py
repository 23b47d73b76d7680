"""The scheduler's former address, for test_families.py and test_kv_options.py alone. It goes when they move on."""

from typing import Any

from castref.interop.server import scheduler
from castref.interop.server.scheduler import Job

__all__ = ["Job", "Scheduler"]


class Scheduler(scheduler.Scheduler):
    def __init__(self, decoder: Any, batch: int, queue: int) -> None:
        super().__init__(decoder, batch)

    def submit(self, jobs: Any) -> None:
        super().submit([jobs])
