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
        """Without a name, the one that this host would submit to."""
        return detect.named(name, self.settings) if name else detect.detect(self.settings)

    def signals(self) -> Signals:
        """Catches them from now on."""
        return Signals()

    def has_ended(self, job: Job) -> bool:
        """Only on proof."""
        return bool(self.scheduler(job.scheduler).ended(job))
