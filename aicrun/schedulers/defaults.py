"""Which of the setting sbatch_options apply to a job: those about which nothing else has spoken."""

from collections.abc import Iterable, Sequence

from aicrun.errors import Refusal, UsageError
from aicrun.options import Option
from aicrun.schedulers import batch

# Each group says one thing in several ways, which sbatch does not take together.
_GROUPS = (
    ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"),
    ("mem", "mem-per-cpu", "mem-per-gpu"),
    ("cpus-per-task", "cpus-per-gpu"),
    ("exclusive", "oversubscribe"),
    ("requeue", "no-requeue"),
)
_OF_VARIABLE = {"timelimit": "time", "mem-per-node": "mem", "array-inx": "array"}
_UNFIT = ("wrap", "test-only", "help", "usage", "version", "wait", "quiet", "parsable")


def applying(words: Sequence[str], given: Sequence[Option], variables: Iterable[str]) -> list[Option]:
    """Return the defaults that neither these options nor sbatch's variables overrule. A later default also does."""
    try:
        defaults, operands = batch.SBATCH.scan(words)
    except Refusal as error:
        raise UsageError(f"the setting sbatch_options: {error.args[0]}", *error.args[1:]) from None
    if unfit := operands or [f"--{option.name}" for option in defaults if option.name in _UNFIT]:
        raise UsageError(f"the setting sbatch_options holds {unfit[0]!r}, which is no option for a job.")
    names = (name.removeprefix("SBATCH_").lower().replace("_", "-") for name in variables if name.startswith("SBATCH_"))
    taken = {_subject(option) for option in (*given, *(Option(_OF_VARIABLE.get(n, n), "gpu", ()) for n in names))}
    taken |= {option.name for option in given}  # sbatch takes only the last of two, even if they ask for other things
    latest = {_subject(option): option for option in defaults}
    return [option for subject, option in latest.items() if subject not in taken]


def _subject(option: Option) -> str:
    if option.name in ("gres", "tres-per-task") and "gpu" in (option.value or ""):
        return "gpus"
    return next((group[0] for group in _GROUPS if option.name in group), option.name)
