"""Settings: a flag, then an AICRUN_* variable, then the exec above, then aicrun.toml, then the default."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from aicrun import limits, messages, text, trace
from aicrun.errors import UsageError, describe


class Settings(NamedTuple):
    """docs/settings.md explains each. A float is a duration in seconds; 0 turns a limit off."""

    state_dir: str = "~/.local/state/aicrun"
    worktree_dir: str = ""
    scheduler: str = "auto"
    controller: str = ""
    controller_timeout: float = 600
    vendor: str = "auto"
    masks: str = "auto"
    lock_dir: str = ""
    podinfo_dir: str = "/etc/podinfo"
    leg: str = ""
    grace: float = 3
    timeout: float = 0
    queue_timeout: float = 0
    stall_timeout: float = 0
    idle_timeout: float = 1800
    keep_on_failure: float = 0
    background_wait: float = 10
    retries: int = 0
    guard: bool = True
    gate: bool = True
    privileged: str = "auto"
    limits: str = "off"
    unlabelled: str = "auto"
    ports: int = 0
    keep_images: float = 7 * 86400
    keep_artifacts: float = 30 * 86400
    keep_worktrees: float = 7 * 86400
    check: str = "auto"
    gpu_wait: float = 15
    busy_mib: int = 1024
    history_dir: str = ""
    avoid_for: float = 6 * 3600
    notify_command: str = ""
    signatures: str = ""
    host: str = ""
    transport: str = "auto"
    ssh_config: str = ""
    ssh_timeout: float = 20
    reconnect_timeout: float = 600
    lease: float = -1  # 120 s in CI, none elsewhere
    remote_python: str = "python3"
    remote_command: str = ""

    def path(self, name: str, default: str = "") -> Path:
        """A folder setting. `default` names the folder inside the state directory that stands in for it."""
        value: str = getattr(self, name)
        if not value:
            return self.path("state_dir") / default
        return Path(os.path.abspath(_expanded(value)))

    def handed_down(self) -> "Settings":
        """What the execs below get: nested ones, tasks, and jobs. Limits and connections are each call's own."""
        return self._replace(**{name: self._field_defaults[name] for name in _OWN})

    def anchored(self) -> "Settings":
        """With absolute paths, for a process that will have another directory or HOME."""
        paths: dict[str, Any] = {name: str(self.path(name)) for name in _PATHS if getattr(self, name)}
        return self._replace(**paths)


CHOICES = {
    "scheduler": ("auto", "slurm", "pyslurm", "spur", "pod", "local"),
    "vendor": ("auto", "amd", "nvidia"),
    "privileged": ("auto", "confine", "mask", "drop", "refuse"),
    "limits": ("off", "job"),
    "unlabelled": ("auto", "warn", "refuse"),
    "check": ("auto", "off", "warn", "fail"),
    "transport": ("auto", "openssh", "paramiko"),
}
MASK_WORDS = ("rocr", "hip", "cuda", "opencl")
MOST_PORTS = 256
_OWN = ("timeout", "stall_timeout", "queue_timeout", "keep_on_failure", "retries", "host", "lease", "ports")
_NAMING_PROGRAMS = ("notify_command", "remote_command", "remote_python", "ssh_config")
_PATHS = ("state_dir", "worktree_dir", "lock_dir", "history_dir", "signatures")
_FALLBACKS = {
    "host": ("AIC_SPUR_HOST",),
    "controller": ("SPUR_CONTROLLER_ADDR", "AIC_SPUR_CONTROLLER"),
    "state_dir": ("AIC_CI_STORAGE_ROOT",),
}
_BOOLEANS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


def _expanded(path: str) -> str:
    """A job of SPUR's that exports nothing has the HOME of spurd."""
    home = os.path.expanduser("~")
    if (
        path.startswith("~/")
        and os.path.exists(home)
        and os.stat(home).st_uid != os.getuid()
        and not os.access(home, os.W_OK)
    ):
        import pwd

        with trace.ignoring(KeyError):
            return pwd.getpwuid(os.getuid()).pw_dir + path[1:]
    return os.path.expanduser(path)


def load(flags: Mapping[str, Any] | None = None, above: Settings | None = None) -> Settings:
    return Settings(**chosen(flags, above))


def chosen(flags: Mapping[str, Any] | None = None, above: Settings | None = None) -> dict[str, Any]:
    """The settings that somebody set. Only these travel to a head node, which has defaults of its own."""
    values: dict[str, Any] = {}
    for name, variables in _FALLBACKS.items():
        if word := next(filter(None, (os.environ.get(variable, "").strip() for variable in variables)), None):
            values[name] = word
    for path, is_trusted in _files():
        written = {name: _checked(name, value, f"{path}: {name}") for name, value in read_toml(path).items()}
        values |= written if is_trusted else _harmless(written, path)
    if above:
        inherited = above.handed_down()._asdict()
        values |= {name: value for name, value in inherited.items() if value != Settings._field_defaults[name]}
    for name in Settings._fields:
        variable = f"AICRUN_{name.upper()}"
        if word := os.environ.get(variable, "").strip():
            values[name] = _checked(name, _from_word(name, word), variable)
    for name, value in (flags or {}).items():
        if value is not None:
            values[name] = _checked(name, value, f"--{name.replace('_', '-')}")
    return values


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return parse_toml(text.decode(limits.read(path)), str(path))
    except OSError as error:
        raise UsageError(f"cannot read {describe(error)}") from None


def parse_toml(source: str, where: str) -> dict[str, Any]:
    import tomli

    try:
        return tomli.loads(source)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where} is not valid TOML: {error}") from None


def _files() -> Iterator[tuple[Path, bool]]:
    """The site's, the user's, then the project's: later ones win. With each, whether it may name programs."""
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    yield from ((Path(p), True) for p in ("/etc/aicrun.toml", f"{home}/aicrun/aicrun.toml") if os.path.isfile(p))
    if named := os.environ.get("AICRUN_CONFIG"):
        yield Path(named), True
    elif found := _projects_file():
        yield found, _is_own(found)


def _projects_file() -> Path | None:
    try:
        here = Path.cwd()
    except FileNotFoundError:  # it has been deleted
        return None
    # Above the checkout, as in /tmp, the file could be anybody's.
    top = next((folder for folder in (here, *here.parents) if os.path.exists(f"{folder}/.git")), here)
    for folder in (here, *here.parents):
        if os.path.isfile(f"{folder}/aicrun.toml"):
            return folder / "aicrun.toml"
        if folder == top:
            break
    return None


def _is_own(path: Path) -> bool:
    return os.path.exists(path) and path.lstat().st_uid == path.stat().st_uid == os.getuid()


def _harmless(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """Of a colleague's file. Programs are run from the state directory, so that has to be the user's own."""
    ignored = [name for name in _NAMING_PROGRAMS if values.get(name)]
    for name in ("state_dir", "worktree_dir"):
        folder = values.get(name, "")
        if folder and not (_is_own(Path(folder)) or (folder.startswith("~/") and ".." not in folder)):
            ignored.append(name)
    if ignored:
        messages.warn(
            f"{path} is not yours, so it may not set {', '.join(ignored)}.",
            f"If you trust it, export AICRUN_CONFIG={path}",
        )
    return {name: value for name, value in values.items() if name not in ignored}


def _from_word(name: str, word: str) -> Any:
    kind = Settings.__annotations__[name]
    if kind is bool:
        return _BOOLEANS.get(word.lower(), word)
    return int(word) if kind is int and text.is_number(word) else word


def _checked(name: str, value: Any, where: str) -> Any:
    if name not in Settings._fields:
        from difflib import get_close_matches

        close = get_close_matches(name.lower(), Settings._fields, 1)
        raise UsageError(f"{where}: no such setting.", *(f"Did you mean {match}?" for match in close))
    kind = Settings.__annotations__[name]
    if kind is float and type(value) in (int, float, str):
        try:
            return text.parse_duration(value if isinstance(value, str) else f"{value:f}")
        except (UsageError, OverflowError):
            raise UsageError(f"{where}: expected a duration such as 90, 1.5m or 2h, not {value!r}.") from None
    if type(value) is not kind or (kind is int and value < 0) or (kind is str and "\0" in value):
        expected = {str: "text", int: "a whole number", bool: "true or false", float: "a duration"}[kind]
        raise UsageError(f"{where}: expected {expected}, not {value!r}.")
    if name in CHOICES and value not in CHOICES[name]:
        raise UsageError(f"{where}: expected one of {', '.join(CHOICES[name])}, not {value!r}.")
    if name == "ports" and value > MOST_PORTS:
        raise UsageError(f"{where}: {value} is more than the limit of {MOST_PORTS}.")
    if name == "masks":
        return _masks(value, where)
    if not value and name in ("state_dir", "remote_python"):
        raise UsageError(f"{where}: must not be empty.")
    return value.strip() if kind is str else value


def _masks(value: str, where: str) -> str:
    words = value.lower().replace(",", " ").split()
    if words not in (["auto"], ["none"]) and not (words and set(words) <= set(MASK_WORDS)):
        raise UsageError(f"{where}: expected auto, none, or some of {','.join(MASK_WORDS)}, not {value!r}.")
    return ",".join(words)
