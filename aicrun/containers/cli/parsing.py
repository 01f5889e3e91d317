"""Read a container command: what stands before it, such as sudo or timeout, and the options of each client.

A test holds the tables of options against each client's --help.
"""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from aicrun import fs, options, text
from aicrun.errors import Refusal, UsageError, describe
from aicrun.options import Grammar, Option

DOCKER = Grammar(
    "docker",
    valued="config c|context H|host l|log-level tlscacert tlscert tlskey",
    flags="D|debug h|help tls tlsverify v|version",
)
PODMAN = Grammar(
    "podman",
    valued="""cdi-spec-dir cgroup-manager config conmon c|connection context db-backend events-backend hooks-dir
        H|host identity imagestore log-level module namespace network-cmd-path network-config-dir out root runroot
        runtime runtime-flag ssh storage-driver storage-opt tmpdir url volumepath""",
    flags="D|debug help noout r|remote syslog transient-store v|version",
)
RUN = Grammar(
    "run",
    valued="""add-host annotation a|attach blkio-weight blkio-weight-device cap-add cap-drop cgroup-parent cgroupns
        cidfile cpu-count cpu-percent cpu-period cpu-quota cpu-rt-period cpu-rt-runtime c|cpu-shares cpus cpuset-cpus
        cpuset-mems detach-keys device device-cgroup-rule device-read-bps device-read-iops device-write-bps
        device-write-iops dns dns-opt|dns-option dns-search domainname entrypoint e|env env-file expose gpus group-add
        health-cmd health-interval health-retries health-start-interval health-start-period health-timeout h|hostname
        io-maxbandwidth io-maxiops ip ip6 ipc isolation kernel-memory l|label label-file link link-local-ip log-driver
        log-opt mac-address m|memory memory-reservation memory-swap memory-swappiness mount name net|network
        net-alias|network-alias oom-score-adj pid pids-limit platform p|publish pull restart runtime security-opt
        shm-size stop-signal stop-timeout storage-opt sysctl tmpfs ulimit u|user userns uts v|volume volume-driver
        volumes-from w|workdir

        arch authfile cert-dir cgroup-conf cgroups chrootdirs conmon-pidfile creds decryption-key env-merge gidmap
        group-entry health-log-destination health-max-log-count health-max-log-size health-on-failure
        health-startup-cmd health-startup-interval health-startup-retries health-startup-success
        health-startup-timeout hosts-file hostuser image-volume init-ctr init-path os passwd-entry personality pidfile
        pod pod-id-file preserve-fd preserve-fds rdt-class requires retry retry-delay sdnotify seccomp-policy secret
        shm-size-systemd subgidname subuidname systemd timeout tz uidmap umask unsetenv variant""",
    flags="""d|detach disable-content-trust help init i|interactive no-healthcheck oom-kill-disable privileged
        P|publish-all q|quiet read-only rm sig-proxy t|tty use-api-socket

        env-host http-proxy no-hostname no-hosts passwd read-only-tmpfs replace rmi rootfs tls-verify unsetenv-all""",
)
EXEC = Grammar(
    "exec",
    valued="cidfile detach-keys e|env env-file preserve-fd preserve-fds u|user w|workdir",
    flags="d|detach help i|interactive l|latest privileged t|tty",
)
# stop, kill, rm and the like. Only the values matter: they must not be taken for containers.
LIFECYCLE = Grammar(
    "stop",
    valued="checkpoint checkpoint-dir cidfile detach-keys f|filter s|signal timeout|t|time",
    flags="a|all attach help i|ignore interactive l|latest running sig-proxy",
)
REMOVE = Grammar(
    "rm", valued="cidfile filter t|time", flags="a|all depend f|force help i|ignore l|latest link v|volumes"
)
IMAGE_REMOVE = Grammar("rmi", valued="platform", flags="a|all f|force help i|ignore no-prune")
IMAGE_PRUNE = Grammar("image prune", valued="filter", flags="a|all build build-cache external f|force help volumes")
COMPOSE = Grammar(
    "compose",
    valued="ansi env-file f|file parallel profile progress workdir|project-directory p|project-name",
    flags="all-resources compatibility dry-run h|help no-ansi verbose v|version",
)
COMPOSE_UP = Grammar(
    "compose up",
    valued="attach exit-code-from no-attach pull scale t|timeout wait-timeout",
    flags="""abort-on-container-exit abort-on-container-failure always-recreate-deps attach-dependencies build
        d|detach dry-run force-recreate h|help menu no-build no-color no-deps no-log-prefix no-recreate no-start no-up
        prune quiet quiet-build quiet-pull remove-orphans V|renew-anon-volumes timestamps wait w|watch y|yes""",
)
COMPOSE_RUN = Grammar(
    "compose run",
    valued="""cap-add cap-drop entrypoint e|env env-from-file l|label name p|publish pull u|user v|volume
        w|workdir""",
    flags="""build d|detach dry-run h|help i|interactive no-deps no-TTY|T|no-tty q|quiet quiet-build
        quiet-pull remove-orphans rm P|service-ports t|tty use-aliases""",
)
APPTAINER = Grammar(
    "apptainer", valued="c|config", flags="build-config d|debug h|help nocolor q|quiet s|silent v|verbose version"
)
APPTAINER_EXEC = Grammar(
    "apptainer exec",
    valued="""add-caps app apply-cgroups authfile B|bind blkio-weight blkio-weight-device cdi-dirs cpu-shares cpus
        cpuset-cpus cpuset-mems pwd|cwd device dmtcp-launch dmtcp-restart dns docker-host drop-caps env env-file
        fusemount H|home hostname memory memory-reservation memory-swap mount netns-path network network-args
        no-mount o|overlay pem-path pid-file pids-limit runscript-timeout S|scratch security s|shell W|workdir""",
    flags="""allow-setuid boot e|cleanenv compat c|contain C|containall disable-cache docker-login f|fakeroot h|help
        i|ipc keep-privs n|net no-eval no-home no-https no-init no-pid no-privs no-umask nv nvccli oci oom-kill-disable
        passphrase p|pid rocm sharens unsquash u|userns uts w|writable writable-tmpfs""",
)
SUDO = Grammar(
    "sudo",
    valued="C|close-from D|chdir g|group h|host p|prompt R|chroot r|role t|type T|command-timeout U|other-user u|user",
    flags="""A|askpass b|background B|bell e|edit E|preserve-env H|set-home i|login k|reset-timestamp l|list N|no-update
        n|non-interactive P|preserve-groups S|stdin s|shell""",
)
_WRAPPERS = {
    "sudo": SUDO,
    "env": Grammar("env", valued="u|unset C|chdir", flags="i|ignore-environment v|debug"),
    "timeout": Grammar("timeout", valued="k|kill-after s|signal", flags="f|foreground p|preserve-status v|verbose"),
    "nice": Grammar("nice", valued="n|adjustment", flags=""),
    "nohup": Grammar("nohup", valued="", flags=""),
    "stdbuf": Grammar("stdbuf", valued="i|input o|output e|error", flags=""),
    "time": Grammar("time", valued="f|format o|output", flags="a|append p|portability v|verbose"),
}


class Command(NamedTuple):
    """A command line, split at the container client."""

    before: list[str]
    program: str
    arguments: list[str]
    env: dict[str, str]  # as the program will have it
    sudo: list[str]  # to run another command as the same user
    as_root: bool
    cwd: str = ""

    @property
    def name(self) -> str:
        return os.path.basename(self.program)

    def with_arguments(self, arguments: Sequence[str]) -> list[str]:
        """Return the whole line, with these arguments for the client."""
        return [*self.before, self.program, *arguments]

    def variables(self, files: Sequence[str], given: Sequence[str]) -> dict[str, str]:
        """Return a container's variables. `given` beats the env files, and a bare name takes its value from here."""
        found: dict[str, str | None] = {}
        for file in files:
            path = os.path.join(self.cwd, file)
            try:
                if not os.path.isfile(path) and os.path.exists(path):
                    _rewindable(path)
                found |= text.assignments(text.decode_foreign(fs.read(path)))
            except OSError as error:
                raise UsageError(f"cannot read the env file {describe(error)}.") from None
        for name, assigned, value in (entry.partition("=") for entry in given):
            if name.endswith("*") and not assigned:  # podman's wildcard
                found |= {other: None for other in self.env if other.startswith(name[:-1])}
            else:
                found[name] = value if assigned else None
        values = {name: self.env.get(name) if value is None else value for name, value in found.items()}
        return {name: value for name, value in values.items() if value is not None}


def find_command(argv: Sequence[str], programs: Sequence[str]) -> Command | None:
    """Return the command behind any wrappers, or None if it is not one of `programs`."""
    rest, env, cwd = list(argv), dict(os.environ), ""
    sudo: list[str] = []
    as_root = os.getuid() == 0
    while rest and (name := os.path.basename(rest[0])) in _WRAPPERS:
        try:
            given, after = _WRAPPERS[name].scan(rest[1:])
        except Refusal:
            if any(os.path.basename(word) in programs for argument in rest for word in argument.split()):
                raise
            return None
        cwd = os.path.join(cwd, options.last(given, "chdir") or "")
        if name == "sudo" and options.has(given, "list", "edit"):
            return None
        if name == "sudo":
            kept = [option for option in given if option.name in ("user", "group", "preserve-env", "set-home")]
            sudo = [rest[0], "-n", *(f"--{o.name}" + (f"={o.value}" if o.value else "") for o in kept)]
            as_root = runs_as_root(given)
        elif name == "env":
            env = {} if options.has(given, "ignore-environment") else env
            unset = [option.value for option in given if option.name == "unset"]
            env = {key: value for key, value in env.items() if key not in unset}
        while name in ("env", "sudo") and after and "=" in after[0]:
            key, _, value = after.pop(0).partition("=")
            env[key] = value
        rest = after[1:] if name == "timeout" else after
    if not rest or os.path.basename(rest[0]) not in programs:
        return None
    return Command(list(argv[: len(argv) - len(rest)]), rest[0], rest[1:], env, sudo, as_root, cwd)


def runs_as_root(given: Sequence[Option]) -> bool:
    """Return whether sudo runs a command as root, with these options."""
    return options.last(given, "user") in (None, "root", "#0") and not options.has(given, "list", "edit")


def values(given: Sequence[Option], name: str) -> list[str]:
    """Return the value of each use of an option."""
    return [option.value or "" for option in given if option.name == name]


def _rewindable(path: str) -> None:
    """Put a file in place of the pipe of `--env-file <(...)`, since the client must read it after us."""
    match = re.fullmatch(r"/(?:dev|proc/self)/fd/([0-9]+)", path.replace("/dev/stdin", "/dev/fd/0"))
    if match:
        with open(fs.memory_file("env-file"), "wb") as copy:
            copy.write(fs.read(path))
            copy.flush()
            os.dup2(copy.fileno(), int(match[1]))
            os.lseek(copy.fileno(), 0, os.SEEK_SET)
    elif path != os.devnull:
        raise Refusal(f"the env file {path} can be read only once, and aicrun must check it for GPU masks.")
