"""The start of `step`. It begins to connect before the rest of its code is loaded, since both take time."""

import os
from typing import Any

from aicrun.client import addresses
from aicrun.errors import UsageError
from aicrun.settings import Settings


def step(key: str | None, cmd: tuple[str, ...] = (), file: str = "", **flags: Any) -> int:
    if not (key := key or os.environ.get(addresses.KEY_VARIABLE)):
        raise UsageError(f"which allocation? Give --in KEY, or export {addresses.KEY_VARIABLE}=$(aicrun alloc ...).")
    extras = {name: flags.pop(name) for name in ("env", "collect", "collect_to") if name in flags}
    chosen = addresses.chosen_for(key, flags)
    if chosen.get("host"):
        from aicrun.remote import dialling

        dialling.dial_ahead(Settings(**chosen))
    from aicrun.client import ordering

    return ordering.step(key, chosen, cmd, file, **extras)
