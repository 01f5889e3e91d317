"""JSON as the engine reads it: a key in any letter case, the last of several, and objects merged.

The engine is sent what we have read, with one spelling of each key, so the two cannot differ on what it says.
"""

import json
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from aicrun.errors import UsageError

T = TypeVar("T")
Document = dict[str, Any]


def parse(body: bytes) -> Document:
    """What follows the first value is ignored."""
    try:
        found, _ = json.JSONDecoder(object_pairs_hook=_merged).raw_decode(body.decode(errors="replace").lstrip())
    except (ValueError, RecursionError) as error:
        raise UsageError(f"cannot read the request as JSON: {error}.") from None
    if not isinstance(found, dict):
        raise UsageError("cannot read the request: expected a JSON object.")
    return found


def field(holder: Document, key: str, kind: type[T]) -> T:
    """Its value, or an empty one. From now on it has this spelling, and a list or object can be changed in place."""
    spellings = [name for name in holder if name.casefold() == key.casefold()]
    value = _merged((key, holder.pop(name)) for name in spellings).get(key)
    if value is not None and type(value) is not kind:
        raise UsageError(f"cannot read the request: {key} has the wrong type.")
    if value is not None:
        holder[key] = value
    return kind() if value is None else value


def section(holder: Document, key: str) -> Document:
    """An object, which is made if it is missing."""
    holder[key] = found = field(holder, key, dict)
    return found


def items(holder: Document, key: str, kind: type[T]) -> list[T]:
    found = field(holder, key, list)
    if any(type(item) is not kind for item in found):
        raise UsageError(f"cannot read the request: an item of {key} has the wrong type.")
    return found


def take(holder: Document, key: str, kind: type[T], is_taken: Callable[[T], bool]) -> None:
    """Removes those items from a list."""
    if found := items(holder, key, kind):
        holder[key] = [item for item in found if not is_taken(item)]


def add(holder: Document, key: str, more: Iterable[Any]) -> None:
    """Appends those that the list lacks."""
    present = field(holder, key, list)
    if new := [item for item in more if item not in present]:
        holder[key] = present + new


def put(holder: Document, key: str, value: Any) -> None:
    field(holder, key, type(value))
    holder[key] = value


def _merged(pairs: Iterable[tuple[str, Any]]) -> Document:
    found: Document = {}
    for key, value in pairs:
        earlier = found.pop(key, None)
        if isinstance(earlier, dict) and isinstance(value, dict):
            value = _merged([*earlier.items(), *value.items()])
        found[key] = value
    return found
