"""What the code of a run's life cycle needs from outside itself."""

from aicrun.clock import Clock
from aicrun.records.identity import Job
from aicrun.records.store import Store
from aicrun.runs.watch import Signals
from aicrun.schedulers import detect
from aicrun.schedulers.base import Scheduler
from aicrun.settings import Settings


class World:
    """A clock, the schedulers and a store. The simulation passes its own, and so drives the real code."""

    def __init__(self, settings: Settings, store: Store | None = None) -> None:
        self.settings = settings
        self.store = store or Store(settings.path("state_dir"))
        self.clock = Clock()

    def scheduler(self, name: str = "") -> Scheduler:
        """Return the scheduler of that name, or without one, the one that this host would submit to."""
        return detect.named(name, self.settings) if name else detect.detect(self.settings)

    def signals(self) -> Signals:
        """Catch INT, TERM and HUP from now on, and return where they can be waited for."""
        return Signals()

    def has_ended(self, job: Job) -> bool:
        """Return whether the job is proven to have ended."""
        return bool(self.scheduler(job.scheduler).ended(job))
