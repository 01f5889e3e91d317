"""SPUR's two kinds of GPU id: a position in spurd's table, and in later releases a PCI address."""

from collections.abc import Iterable, Mapping

from aicrun.gpus.model import Gpu, Machine
from aicrun.schedulers.base import Unmappable

# No GPU has a lower address: 0000:00:00.0 is the host bridge.
_LOWEST_ADDRESS = 1 << 8


def are_addresses(ids: Iterable[int]) -> bool:
    return any(number >= _LOWEST_ADDRESS for number in ids)


def held_here(
    counts: Mapping[int, int], node_count: int, stated: list[int] | None, machine: Machine, table: list[Gpu] | None
) -> list[int] | None:
    """Return the job's ids on this node, as positions wherever the driver shows enough to count them.

    The controller sums over the job's nodes: `counts` gives each id with the number of nodes that hold it.
    So an id that not all of them hold needs the word of the kernel, or of the variable, which is `stated`.
    With neither, return None.
    """
    possible, certain = set(counts), {number for number, count in counts.items() if count >= node_count}
    named = _by_address(possible, machine)
    allowed = {number for number, gpu in named.items() if not gpu.fenced_off}
    if machine.is_confined and (are_addresses(possible) or (stated and not possible)):
        if {named[number] for number in allowed} != set(machine.reachable):
            raise Unmappable("the kernel allows GPUs that SPUR's controller does not name")
        possible = certain = certain | allowed
        if machine.hidden:
            return sorted(certain)
    positions = {number: number for number in range(len(table) if table else machine.total)}
    positions |= {number: table.index(gpu) for number, gpu in named.items() if table}
    if strangers := certain - set(positions):
        raise _unknown(min(strangers))
    if stated and possible and not set(stated) <= {positions.get(number) for number in possible}:
        raise Unmappable("SPUR's variable names GPUs outside the job")
    return sorted(positions[number] for number in certain) if certain == possible else stated


def _by_address(ids: set[int], machine: Machine) -> dict[int, Gpu]:
    """Return the GPUs in sight that these ids name by address."""
    named: dict[int, Gpu] = {}
    for number in sorted(number for number in ids if number >= _LOWEST_ADDRESS):
        domain, bus, device = number >> 24, number >> 16 & 0xFF, number >> 11 & 0x1F
        function, partition = number >> 8 & 7, number & 0xFF
        if domain > 0xFFFF or partition > 7 or (function and partition):
            raise _unknown(number)
        # The driver puts a partition's number in the function's place. Some releases of SPUR leave it there.
        address = f"{domain:04x}:{bus:02x}:{device:02x}.{function or partition}"
        matches = [gpu for gpu in machine.gpus if gpu.pci[-len(address) :] == address]  # SPUR cuts a longer domain
        if len(matches) > 1:
            raise Unmappable(f"SPUR's id {number} stands for {address}, which several GPUs share")
        if matches:
            named[number] = matches[0]
    return named


def _unknown(number: int) -> Unmappable:
    return Unmappable(f"SPUR's id {number} names no GPU of this node, or has a form that aicrun does not know")
