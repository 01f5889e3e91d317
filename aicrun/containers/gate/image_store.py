"""An engine's images through its API, which costs no process for each question."""

import json
from typing import Any
from urllib.parse import quote, urlencode

from aicrun.containers.gate import wire
from aicrun.containers.gate.view import JobView
from aicrun.containers.images.store import Image, Step, Store
from aicrun.errors import Unreachable


class ApiStore(Store):
    def __init__(self, view: JobView) -> None:
        super().__init__(view.gate.engine)
        self._get, self._upstream = view.get, view.gate.upstream

    def listing(self, *labels: str) -> list[Image]:
        filters = json.dumps({"label": labels} if labels else {})
        return [Image.described(said) for said in self._get("/images/json", all="1", filters=filters) or ()]

    def inspection(self, name: str) -> dict[str, Any] | None:
        said: dict[str, Any] | None = self._get(f"/images/{name}/json")
        return said

    def history(self, image_id: str) -> list[Step]:
        steps = self._get(f"/images/{image_id}/history") or []
        return [(step["Created"], step["CreatedBy"], step["Size"]) for step in reversed(steps)]

    def used_ids(self) -> set[str]:
        return {container["ImageID"] for container in self._get("/containers/json", all="1") or ()}

    def tag(self, image_id: str, name: str) -> None:
        repository, _, tag = name.rpartition(":")
        query = urlencode({"repo": repository, "tag": tag})
        answer = wire.exchange(self._upstream, "POST", f"/images/{quote(image_id)}/tag?{query}")
        if not answer.is_ok:
            raise Unreachable(f"the engine cannot tag an image as {name}: {answer.body.decode(errors='replace')}")

    def delete(self, name: str) -> bool:
        return wire.exchange(self._upstream, "DELETE", f"/images/{quote(name)}").is_ok
