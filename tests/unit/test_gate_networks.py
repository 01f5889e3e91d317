from types import SimpleNamespace

import pytest

from aicrun.containers.engine import Answer
from aicrun.containers.gate import resources


@pytest.mark.parametrize("method", ["GET", "DELETE"])
def test_a_network_that_another_job_makes_after_the_gates_look_is_not_reached(method):
    view = SimpleNamespace(network=lambda word: None, unmapped=lambda answer: answer)
    call = SimpleNamespace(method=method, is_libpod=False, send=lambda: Answer.of(200, {"Name": "app_default"}))
    answer = resources.serve_network(call, view, "app_default", "")
    assert (answer.status, answer.message) == (404, "network app_default not found")
