"""What sacct says of a job."""

import re

from aicrun.programs import Reply
from aicrun.schedulers.base import JobStatus

# slurmdbd keeps no comment by default, but it does keep the sbatch line. Free text is not escaped, so it comes last.
FIELDS = "JobIDRaw,User,State,NodeList,Submit,ExitCode,JobName,Comment,SubmitLine"
_ROW = re.compile(
    r"(?P<id>[0-9]+)\|(?P<user>[^|]*)\|(?P<state>\w+)[^|]*\|(?P<nodes>[^|]*)\|(?P<submitted>[^|]*)\|"
    r"(?:(?P<code>[0-9]{1,10}):(?P<signal>[0-9]{1,10})\|(?P<name>[^|]*)\|)?(?P<rest>.*)"
)


def parse(listing: str, final_states: set[str]) -> list[JobStatus]:
    rows = filter(None, map(_ROW.fullmatch, listing.splitlines()))
    return [
        JobStatus(
            id=row["id"],
            user=row["user"],
            state=row["state"],
            final=row["state"] in final_states,
            nodes=row["nodes"].replace("None assigned", ""),
            name=row["name"] or "",
            submitted=row["submitted"],
            exit_code=int(row["code"] or 0),
            signal=int(row["signal"] or 0),
            command=row["rest"],
        )
        for row in rows
    ]


def is_disabled(reply: Reply) -> bool:
    return "accounting storage is disabled" in reply.complaint
