"""Which masks a script works with, and so which it should be given. Nothing here does I/O.

HIP reads CUDA's mask only while its own is unset. So a script that sets CUDA's must not be given HIP's.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

from aicrun.gpus.masks import CUDA, HIP, MASKS, ROCR
from aicrun.settings import MASK_WORDS

BY_WORD = dict(zip(MASK_WORDS, MASKS, strict=True))
_COMMENT = r"(?m)^\s*#.*"
# An echo of one mask may feed a loop or a function's caller. One that shows HIP's beside it is for a reader.
_PRINTING = rf"(?m)(?<![(`])\becho (?=[^\n;&]*{HIP})[^\n;&|>()`?\\]*(?=$|[;&])"
_FAILS_ON_UNSET = r"(\bset|sh) -\w*u|nounset"
# In a shell, csh, make or Python. Not in `echo "NAME=$NAME"`, as a copy of HIP's, nor as an option of a container.
_ASSIGNED = (
    r"""(?<!-e )(?<!--env )(?<![$={{]){0}(?:["']\]?)?\s*"""
    r"""(?:[:?]?=(?!=|["']?\$\{{?(?:{0}|HIP_VISIBLE_DEVICES)\b)|(?<=["']):)|setenv\s+{0}"""
)
_DROPPED = rf"""(?:\bunset(?:env)?\b[^\n;&|]*|-u ?|pop\(["']|del \S*["']){ROCR}|\benv -i\b|\bunset +"?\$"""
_ARITHMETIC = r"\$\(\(|\bint\(|\bmap\(int|\bexpr\b"


class Usage(NamedTuple):
    named: tuple[str, ...] = ()
    needed: tuple[str, ...] = ()  # for more than to print them
    assigned: tuple[str, ...] = ()
    drops_rocr: bool = False
    has_ray: bool = False  # which does not start with ROCr's mask and without HIP's
    has_engine: bool = False
    expands_hip: bool = False
    reckons: bool = False  # it may take the entries of a mask for numbers

    @staticmethod
    def of(text: str) -> "Usage":
        if not any(name in text for name in MASKS):
            return Usage()
        text = re.sub(_COMMENT, "", text)
        working = text if re.search(_FAILS_ON_UNSET, text) else re.sub(_PRINTING, "", text)
        return Usage(
            tuple(name for name in MASKS if name in text),
            tuple(name for name in MASKS if name in working),
            tuple(name for name in MASKS if re.search(_ASSIGNED.format(name), text)),
            bool(re.search(_DROPPED, text)),
            bool(re.search(r"\b(ray|vllm)\b", text)),
            bool(re.search(r"\b(docker|podman)\b", text)),
            bool(re.search(rf"\$\{{?{HIP}", working)),
            bool(re.search(_ARITHMETIC, text)),
        )

    def __or__(self, other: "Usage") -> "Usage":
        return Usage(
            tuple(name for name in MASKS if name in self.named + other.named),
            tuple(name for name in MASKS if name in self.needed + other.needed),
            tuple(name for name in MASKS if name in self.assigned + other.assigned),
            self.drops_rocr or other.drops_rocr,
            self.has_ray or other.has_ray,
            self.has_engine or other.has_engine,
            self.expands_hip or other.expands_hip,
            self.reckons or other.reckons,
        )

    @property
    def undoes_rocr(self) -> bool:
        """Whether the other masks may come to count the whole machine: without ROCr's, or as its new value."""
        return self.drops_rocr or (ROCR in self.assigned and len(self.needed) > 1)

    @property
    def shuns_hip(self) -> bool:
        if HIP in self.assigned:  # it does that by itself where it wants to
            return CUDA in self.assigned and not self.expands_hip
        if not {CUDA, ROCR} & set(self.named):
            return False
        return bool({CUDA, ROCR} & set(self.assigned)) or not (HIP in self.named or self.has_ray)


def chosen(setting: str, usage: Usage, inherited: Collection[str]) -> set[str]:
    """`inherited` are those that the command would have had without aicrun."""
    if setting != "auto":
        return {BY_WORD[word] for word in setting.split(",") if word != "none"}
    if not usage.shuns_hip:
        return {ROCR, HIP, *usage.needed}
    if usage.has_ray and ROCR not in usage.named:
        return {CUDA}
    return {ROCR, *usage.named, *inherited} - {HIP}


def spares_hip_in_containers(setting: str, usage: Usage) -> bool:
    """Passing ROCr's mask to a container says nothing against HIP's, which Ray needs beside it."""
    return usage.shuns_hip and CUDA in usage.assigned if setting == "auto" else "hip" not in setting.split(",")


class Masking(NamedTuple):
    """What an exec has made of all this."""

    usage: Usage = Usage()
    values: dict[str, str] | None = None  # those that it has exported
