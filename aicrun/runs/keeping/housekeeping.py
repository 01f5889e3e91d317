"""What runs remove in passing, so that no site needs a cron job. None of its trouble is the run's."""

from aicrun import messages, trace, waiting
from aicrun.errors import AicrunError
from aicrun.records import files, fresh
from aicrun.records.record import Record
from aicrun.records.store import Store
from aicrun.settings import Settings

_PATIENCE = 10


def before_command(record: Record, settings: Settings) -> None:
    """Only a run on this node can remove its images. A session sees to artifacts afterwards."""
    store = Store.of(record)
    with trace.ignoring(AicrunError, OSError), waiting.briefly(_PATIENCE):
        if settings.keep_images and files.names(store.path / "images"):
            from aicrun.containers.images.ledger import Ledger

            for what, remove in Ledger(store.path).unused(settings.keep_images, any_host=False):
                if not remove():
                    messages.note(f"removed {what}, unused for longer than the setting keep_images")
    if record.header.artifacts and not record.nested:
        age_artifacts(store, settings)


def age_artifacts(store: Store, settings: Settings) -> None:
    from aicrun.runs.keeping import artifacts

    with trace.ignoring(AicrunError, OSError):
        if settings.keep_artifacts:
            for path in artifacts.unused_since(store, fresh.server_time(store.runs) - settings.keep_artifacts):
                artifacts.remove(path)
