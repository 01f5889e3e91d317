"""The PET_* variables, which torchrun takes for the flags that it is not given.

They make it span the job's nodes, and so contradict flags that keep it on one: it would wait for peers for ever.
No variable can give way to another flag than its own, so aicrun reads the calls in the command and its scripts.
"""

import re
from collections.abc import Mapping, Sequence

from aicrun.node.mask_choice import read_sources

_NAME = r"(?:\btorchrun|-m\W+torch\.distributed\.(?:run|launch))"
_CALL = rf"""{_NAME}["', \t]+(?=[-$]|\S+\.py)(.*?)(?:\.py\b|[;&|\n]|$)"""
_VALUE = r"""[=\s"',]+"""
_ONE_NODE = (
    rf"--standalone\b|--nnodes{_VALUE}1(:1)?(?![\w:])"
    rf"|--(rdzv.endpoint|master.addr){_VALUE}(localhost|127\.|\[?::1\b)"
)
_LAST_CALL = 5  # seconds for which a dynamic rendezvous that may begin waits for more nodes


def variables(command: Sequence[str], rank: Mapping[str, str], *, names_work: bool) -> dict[str, str]:
    """Return torchrun's variables for a command whose rank has these: MASTER_ADDR, NNODES and so on."""
    # If the command is the call, its script is the workers', and may speak of torchrun in any way.
    is_call = any(re.fullmatch(r"\S*torchrun|torch\.distributed\.(run|launch)", word) for word in command[:3])
    text = " ".join(command) if is_call else read_sources(command).text.replace("\\\n", " ")
    return for_text(text, rank, names_work=names_work)


def for_text(text: str, rank: Mapping[str, str], *, names_work: bool) -> dict[str, str]:
    """Return torchrun's variables for a command that is made of this text."""
    found = {f"PET_{name}": rank[name] for name in ("MASTER_ADDR", "MASTER_PORT", "NNODES", "NODE_RANK")}
    found["PET_NPROC_PER_NODE"] = str(int(rank["GPUS_PER_NODE"]) or 1)
    if rank["NNODES"] == "1":
        return found
    calls = re.findall(_CALL, text)
    if calls and all(re.search(_ONE_NODE, call) for call in calls):
        return {}
    if re.search(_ONE_NODE, text) or not (calls or "PET_NNODES" in text):
        # A range serves both. The default rendezvous takes its upper end, and that of --standalone is content with 1.
        return found | {"PET_NNODES": f"1:{rank['NNODES']}", "PET_RDZV_CONF": f"last_call_timeout={_LAST_CALL}"}
    if not names_work and re.search(r"--rdzv.endpoint\W+MASTER_ADDR", text):
        # torchrun would go by the node's name to tell whether that address is its own.
        return found | {"PET_RDZV_CONF": f"is_host={int(rank['NODE_RANK'] == '0')}"}
    return found
