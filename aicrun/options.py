"""Reading another program's command line far enough to find where its options end."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from aicrun.errors import Refusal

Spellings = dict[str, tuple[str, str]]  # spelling -> (long name, kind)

# Prose that goes on from the line above is indented further than any option.
_HELP_LINE = re.compile(r"(?m)^ {1,8}(?:-(\w),? +)?--(\w[\w-]+)( <|\S*)")


class Option(NamedTuple):
    """One option, as found on a command line."""

    name: str  # the long name, without dashes
    value: str | None
    words: tuple[str, ...]  # as typed; in a bundle such as -it the first option holds the word

    @property
    def enabled(self) -> bool:
        return (self.value or "true").lower() not in ("false", "f", "0")


class Grammar:
    """The options of one program or subcommand.

    Tables are space-separated names; `e|env` gives spellings, of which the last is the name. `optional` options take a
    value only when it is attached. `getopt` allows the abbreviations of getopt_long, and takes an unknown option before
    another option for a plugin's flag. `read_help` gives the installed program's --help, and is called only for an
    option that the tables leave open.
    """

    def __init__(
        self,
        program: str,
        *,
        valued: str,
        flags: str,
        optional: str = "",
        getopt: bool = False,
        read_help: Callable[[str], str] | None = None,
    ):
        self.program, self.getopt, self.read_help = program, getopt, read_help
        self.spellings: Spellings = {
            spelling: (entry.rpartition("|")[2], kind)
            for kind, table in (("valued", valued), ("flag", flags), ("optional", optional))
            for entry in table.split()
            for spelling in entry.split("|")
        }

    def takes_value(self, name: str) -> bool:
        return name in self.spellings and self.spellings[name][1] == "valued"

    def scan(self, argv: Sequence[str]) -> tuple[list[Option], list[str]]:
        """Return the leading options, and everything from the first operand on."""
        options: list[Option] = []
        at = 0
        while at < len(argv) and argv[at].startswith("-") and argv[at] != "-":
            word, following = argv[at], argv[at + 1] if at + 1 < len(argv) else None
            if word == "--":
                return [*options, Option("", None, (word,))], list(argv[at + 1 :])
            found = [self._long(word, following)] if word.startswith("--") else self._short(word, following)
            options += found
            at += 2 if len(found[-1].words) == 2 else 1
        return options, list(argv[at:])

    def scan_mixed(self, argv: Sequence[str]) -> tuple[list[Option], list[str]]:
        """Return the options and the operands of a command whose options may follow its operands."""
        options: list[Option] = []
        operands: list[str] = []
        while argv:
            found, rest = self.scan(argv)
            options += found
            if found and not found[-1].name:
                return options, operands + rest
            end = next((at for at in range(1, len(rest)) if rest[at].startswith("-")), len(rest))
            operands += rest[:end]
            argv = rest[end:]
        return options, operands

    def _long(self, word: str, following: str | None) -> Option:
        spelling, attached, value = word[2:].partition("=")
        known = self.spellings.get(spelling) if len(spelling) > 1 else None
        if known is None and self.getopt:
            known = self._beyond_exact(spelling, attached=bool(attached))
        if attached:
            return Option(known[0] if known else spelling or word, value, (word,))
        if known is None or known[1] == "unclear":
            if self.getopt and (following is None or following.startswith("-")):
                return Option(spelling, None, (word,))
            raise self._unknown(word)
        return self._with_next(known[0], word, following) if known[1] == "valued" else Option(known[0], None, (word,))

    def _beyond_exact(self, spelling: str, *, attached: bool) -> tuple[str, str] | None:
        """Return the name and kind of an abbreviation, or of an option of a plugin or of a later release."""
        matches = _beginning_with(spelling, self.spellings)
        if attached and not matches:
            return None
        installed = self._installed()
        if len(spelling) > 1 and spelling in installed:
            return installed[spelling]
        if len(matches) != 1:  # the tables span many releases, and the installed one may leave no doubt
            matches = _beginning_with(spelling, installed)
        return matches.pop() if len(matches) == 1 else None

    def _installed(self) -> Spellings:
        """Return the options in the program's help. That gets some kinds wrong, so the tables win where they can."""
        listed = _from_help(self.read_help(self.program)) if self.read_help else {}
        return {spelling: self.spellings.get(entry[0], entry) for spelling, entry in listed.items()}

    def _short(self, word: str, following: str | None) -> list[Option]:
        flags: list[str] = []
        last: list[Option] = []
        for at, letter in enumerate(word[1:], 2):
            known = self.spellings.get(letter) or self._installed().get(letter)
            if known is None or known[1] == "unclear":
                raise self._unknown(f"-{letter}")
            (name, kind), tail = known, word[at:]
            if tail and (kind != "flag" or tail[0] == "="):
                last = [Option(name, tail if self.getopt else tail.removeprefix("="), (f"-{letter}{tail}",))]
            elif kind == "valued":
                last = [self._with_next(name, f"-{letter}", following)]
            if last:
                break
            flags.append(name)
        bundle = (word[: len(flags) + 1],)
        return [Option(name, None, () if at else bundle) for at, name in enumerate(flags)] + last

    def _with_next(self, name: str, word: str, following: str | None) -> Option:
        if following is None:
            raise Refusal(f"{self.program}: {word} needs a value.")
        return Option(name, following, (word, following))

    def _unknown(self, word: str) -> Refusal:
        return Refusal(
            f"cannot tell where the options of `{self.program}` end: {word} is unknown to aicrun.",
            "If it is spelled right, write it in its long form with an equals sign (--name=value, or --name=true).",
        )


def _from_help(listing: str) -> Spellings:
    """Return the options that a help text lists in lines such as `  -p, --partition=name   text`."""
    found: Spellings = {}
    for letter, name, value in _HELP_LINE.findall(listing):
        if not value:
            kind = "flag"
        elif value.startswith("[="):
            kind = "optional"
        elif value.startswith("=[") and value.endswith("]") and value.count("[") == 1:
            kind = "unclear"  # plugins write both an optional value and a choice this way
        elif value.startswith(("=", " <")):
            kind = "valued"
        else:
            kind = "unclear"
        found[name] = (name, kind)
        if letter:
            found[letter] = (name, kind)
    return found


def _beginning_with(start: str, spellings: Spellings) -> set[tuple[str, str]]:
    return {entry for spelling, entry in spellings.items() if spelling.startswith(start)}


def words(options: Iterable[Option]) -> list[str]:
    """Return the options as they were typed."""
    return [word for option in options for word in option.words]


def last(options: Iterable[Option], *names: str) -> str | None:
    """Return the value of the last of these options, which is the one that counts."""
    return next((o.value for o in reversed(list(options)) if o.name in names), None)


def has(options: Iterable[Option], *names: str) -> bool:
    """Return whether any of these options is given, and not switched off by its last mention."""
    return any({o.name: o.enabled for o in options if o.name in names}.values())
