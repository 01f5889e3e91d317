"""The one place where secrets are taken out of what goes on to a record or a message.

A secret is known by its value, as that of an --env variable is, or by its place, as the word after --password is.
"""

import os
import re
from collections.abc import Iterable, Iterator

REPO_TOKEN, SSH_KEY = "AICRUN_REPO_TOKEN", "AICRUN_SSH_KEY"
_HIDDEN = "***"
_SHORTEST = 4  # a value such as 1 is everywhere, and is no secret
_SHORTEST_GUESSED, _MOST_GUESSED = 6, 100  # of those that only their name or place gives away

# The patterns are compiled when they are first used, which most calls never do. In them NUL parts a command's words.
IN_URL = r"(?<=://)[^/@\s\0:]*:[^/@\s\0]*@|(?<=https://)[^/@\s\0]*@|(?<=http://)[^/@\s\0]*@"
_ANY_ASSIGNMENT = r"\b(?![A-Z]+_VISIBLE_DEVICES=)([A-Z][A-Z0-9_]*=)(?:'[^']*'|[^\s,']+)"

# Names are matched in lower case, with underscores for dashes and dots.
_SECRET_NAME = r"(token|secret|passw(or)?d|passphrase|(\b|_)pass|_pwd|(api|access|secret|private)_?key)$"
_MAYBE_SECRET_NAME = r"secret|passw|credential|(\b|_)(key|pat|auth|sig|signature)$"
_HARMLESS_NAME = r"(\b|_)(no|ask|per|bos|eos|pad|unk|sep|cls|mask|stop)_(token|pass\w*)$|_(file|path|dir|stdin)$"

_GAP = r"(?:\0|(?:[ \t]|\\\n)+)"
_VALUE = r"""(?P<value>(?<=\0)[^\0]+|'[^'\0]{0,999}'|\\?"[^"\0]{0,999}"|(?:(?!,\w+=)[^\s\0'";&|])+)"""
_NOT_A_FLAG = rf"(?!--|-\w(?:{_GAP}|$))"
_SOME_WORDS = rf"(?:{_GAP}[^\s\0;&|\\]+){{0,12}}?{_GAP}"
_AFTER_NAME = (
    rf"(?<![\w.-])(?P<name>[\w.-]{{1,100}})=(?!=)(?={_VALUE})",
    rf"(?<![\w-])--(?P<name>\w[\w.-]{{0,100}}){_GAP}{_NOT_A_FLAG}(?={_VALUE})",
    r"""(?<![\w-])(?P<name>\w+(?:-\w+)+):[ \t]*(?P<value>[^\r\n\0'"]+)""",  # a header such as X-Api-Key
    r"""["'](?P<name>[\w-]{1,100})\\?["']: ?\\?["'](?P<value>[^\n\0'"\\]+)""",  # JSON
)
# Each is searched for only in a text that holds its first word, since a log may be long.
_PLACES = (
    ("add-mask", r"(?m)(?:(?:^|(?<=\0)|(?<=\r))[ \t]*::add-mask::|##\[add-mask\])(?P<value>[^\r\n\0]+)"),
    ("add-mask", r"""(?<=["'])::add-mask::(?P<value>[^\r\n\0'"]+)"""),
    ("add-mask", rf"::add-mask::{_VALUE}"),
    ("authorization", r"""(?i)authorization:[ \t]*(?:(?:bearer|basic|token) )?(?P<value>[^\r\n\0'"]+)"""),
    ("cookie", r"""(?i)cookie(?::[ \t]*|[\0 =]['"]?(?=[\w.-]+=))(?P<value>[^\r\n\0'"]+)"""),
    ("bearer", r"(?i)\bbearer[\0 ](?P<value>[\w.~+/=-]{8,})"),
    (
        "login",
        rf"\b(?:docker|podman|nerdctl|buildah|skopeo|oras|registry|az|oc){_GAP}login{_SOME_WORDS}-p(?:{_GAP}|=)?{_VALUE}",
    ),
    ("wandb", rf"\bwandb{_GAP}login{_GAP}(?:--relogin{_GAP})?{_NOT_A_FLAG}{_VALUE}"),
    ("sshpass", rf"\bsshpass{_GAP}-p{_GAP}?{_VALUE}"),
    ("mysql", rf"\bmysql\w*{_SOME_WORDS}-p{_VALUE}"),
    ("redis-cli", rf"\bredis-cli{_SOME_WORDS}-a{_GAP}{_VALUE}"),
    ("", r"\b(?P<value>(?:gh[pousr]_|github_pat_|glpat-|dckr_pat_|nvapi-|xox[abprs]-|sk-|pypi-Ag)[\w-]{20,})"),
    ("", r"\b(?P<value>hf_[A-Za-z0-9]{30,}|A[KS]IA[A-Z0-9]{16}\b|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]+)"),
)
_USER_AND_PASSWORD = (
    rf"""(?<![\w-])(?:-[fksSLiI]{{0,6}}[uU]{_GAP}?|--(?:proxy-)?user(?:{_GAP}|=)|--(?:\w+-)?creds(?:{_GAP}|=)|--auth{_GAP})"""
    r"""(?:(?P<word>(?<=\0))|(?P<quote>['"]))?[^\s\0:'"/]{0,100}:(?!//)"""
    r"""(?P<value>(?(word)[^\0]+|(?(quote)[^\n\0'"]+|[^\s\0;&|]+)))"""
)

_taken: dict[str, str] = {}
_values: set[str] = set()


def take_variables() -> None:
    """Take aicrun's own secrets out of the environment, so that nothing that it starts inherits them."""
    for name in (REPO_TOKEN, SSH_KEY):
        if name in os.environ:
            _taken[name] = os.environ.pop(name)
    hide(_taken.values())


def variable(name: str) -> str | None:
    """Return any variable, as aicrun was started with it."""
    return _taken.get(name, os.environ.get(name))


def hide(values: Iterable[str]) -> None:
    """Have `masked` hide these from now on. A log may show a key line by line."""
    lines = (line.strip() for value in values for line in value.splitlines())
    _values.update(line for line in lines if len(line) >= _SHORTEST)


def hide_variables(forwarded: Iterable[str] = ()) -> None:
    """Hide the variables that --env has named, and any whose name says that it is a secret."""
    hide(os.environ.get(name, "") for name in forwarded)
    hide(value for name, value in os.environ.items() if _is_distinctive(value) and _names_secret(name, value))


def learn_from(script: str) -> None:
    """Hide the secrets that a command or script gives away, wherever they turn up."""
    hide(_guessed(script, _spans(script)))


def learn_masks(output: bytes) -> None:
    """Hide the values of the `::add-mask::` commands in these whole lines of a job's output."""
    if b"add-mask" in output:
        for value in re.findall(rb"(?:::add-mask::|##\[add-mask\])([^\r\n]+)", output):
            hide([os.fsdecode(value).replace("%0D", "\r").replace("%0A", "\n").replace("%25", "%")])


def without_credentials(text: str) -> str:
    return re.sub(IN_URL, "", text) if "@" in text else text


def masked(text: str) -> str:
    """Return the text without the secrets that this process knows, or that the text itself gives away."""
    spans = _spans(text)
    pieces, at = [], 0
    for start, end in spans:
        if start >= at:
            pieces += [text[at:start], _HIDDEN]
        at = max(at, end)
    rest = "".join([*pieces, text[at:]])
    for value in sorted(_values | _guessed(text, spans), key=len, reverse=True):
        rest = rest.replace(value, _HIDDEN)
    return without_credentials(rest)


def masked_words(words: Iterable[str]) -> tuple[str, ...]:
    """Return a command's words as `masked` would. They are read together, since a secret may follow its flag."""
    words = [word.replace("\0", " ") for word in words]
    hidden = masked("\0".join(words)).split("\0") if words else []
    return tuple(map(_without_exports, hidden))


def command_without(words: Iterable[str]) -> tuple[str, ...]:
    """Return a command for a record, where it is only ever shown, and hide its secrets from now on."""
    words = tuple(words)
    hide_variables()
    learn_from("\0".join(words))
    return masked_words(words)


def scrubbed(text: str) -> str:
    """Return the text without any variable's value either, for the trace, which gets pasted into bug reports."""
    return re.sub(_ANY_ASSIGNMENT, rf"\1{_HIDDEN}", _without_exports(masked(text)))


def _spans(text: str) -> list[tuple[int, int]]:
    """Return the start and end of each secret that its place gives away, in order."""
    lower = text.lower()
    matches = [match for word, pattern in _PLACES if word in lower for match in re.finditer(pattern, text)]
    matches += (match for match in re.finditer(_USER_AND_PASSWORD, text) if not _is_user_and_group(match))
    return sorted([*(match.span("value") for match in matches), *_after_names(text)])


def _after_names(text: str) -> Iterator[tuple[int, int]]:
    for match in (match for pattern in _AFTER_NAME for match in re.finditer(pattern, text)):
        if _names_secret(match["name"], match["value"].strip("\\'\"")):
            start, end = match.span("value")
            yield start, _end_of_word(text, start) if _begins_plain_word(text, match.start()) else end


def _begins_plain_word(text: str, at: int) -> bool:
    """Return whether a word of a command begins here that no shell will split, unlike the script after `sh -c`."""
    return text[at - 1 : at] == "\0" and not re.search(r"\0(-\w*c|--wrap)\0$", text[max(at - 20, 0) : at])


def _end_of_word(text: str, at: int) -> int:
    end = text.find("\0", at)
    return end if end >= 0 else len(text)


def _is_user_and_group(match: re.Match[str]) -> bool:
    """Return whether this -u is a container engine's, which takes USER:GROUP."""
    before = match.string[max(match.start() - 2000, 0) : match.start()]
    programs = re.findall(r"(?<![\w.:=-])(docker|podman|nerdctl|curl)(?=[\s\0]|-compose)", before)
    is_engine = bool(programs) and programs[-1] != "curl" and "creds" not in match[0]
    return is_engine or bool(re.search(r"""[\0 ='"u]\d+:\d+$""", match[0]))


def _names_secret(name: str, value: str) -> bool:
    plain = re.sub(r"[.-]", "_", name.lower())
    if re.search(_HARMLESS_NAME, plain):
        return False
    if re.search(_SECRET_NAME, plain):
        return True
    # SORT_KEY=name and --input-key question are no secrets, so such a name needs a value that could be one.
    could_be_one = (
        len(value) >= 8
        and _is_distinctive(value)
        and (name.isupper() or not value.isidentifier() or any(map(str.isdigit, value)))
    )
    return could_be_one and bool(re.search(_MAYBE_SECRET_NAME, plain))


def _guessed(text: str, spans: list[tuple[int, int]]) -> set[str]:
    values = dict.fromkeys(text[start:end].strip("\\'\" ") for start, end in spans)
    return set([value for value in values if _is_distinctive(value)][:_MOST_GUESSED])


def _is_distinctive(value: str) -> bool:
    """Return whether a value can be hidden everywhere: it is not short, a path, or a reference to a variable."""
    return len(value) >= _SHORTEST_GUESSED and not value.startswith(("/", "./", "../", "~/", "$"))


def _without_exports(word: str) -> str:
    """Hide every value of --export. Its names may be in any case, and its values may hold spaces."""
    if not word.startswith("--export="):
        return word
    return "--export=" + re.sub("=[^,]*", f"={_HIDDEN}", word.removeprefix("--export="))
