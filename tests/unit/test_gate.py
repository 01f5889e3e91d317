"""The parts of the gate that need no engine. The job holds renderD128 and renderD134."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aicrun.containers import share
from aicrun.containers.gate import address, builders, specs
from aicrun.containers.gate.specs import DockerSpec, LibpodSpec
from aicrun.containers.request import Request
from aicrun.containers.share import Share
from aicrun.errors import AicrunError, UsageError
from tests.unit.machines import Host, owner

GATE = "unix:///var/tmp/aicrun-1000/gate-0badcafe-0123456789abcdef/docker.sock"
OWNED = ["renderD128", "renderD134"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return owner(Host(tmp_path_factory.mktemp("host"), "shuffled"), OWNED, direct=False)


def fenced(job, kind, body):
    spec, request = kind(specs.parse(body.encode())), Request()
    spec.read(request)
    spec.apply(job.decide(request, quiet=True))
    return spec.document


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('{"a": 1, "A": 2}', 2),
        ('{"A": 1, "a": 2, "A": 3}', 3),
        ('{"a": {"x": 1}, "A": {"y": 2}, "a": {"x": 3}}', {"x": 3, "y": 2}),
        ('{"a": [1], "A": [2]} {"a": [3]}', [2]),
    ],
)
def test_the_last_spelling_wins_and_only_one_is_sent_on(body, expected):
    document = specs.parse(body.encode())
    assert specs.field(document, "A", type(expected)) == expected and document == {"A": expected}


def test_an_engine_never_sees_a_spelling_that_the_fence_has_not(job):
    body = '{"hostconfig": {"privileged": true, "PRIVILEGED": null, "devices": [{"pathonhost": "/dev/dri"}]}}'
    host = fenced(job, DockerSpec, body)["HostConfig"]
    assert set(host) == {"Privileged", "Devices", "GroupAdd"} and host["Privileged"] is False
    assert [device["PathOnHost"] for device in host["Devices"]] == ["/dev/kfd", *(f"/dev/dri/{n}" for n in OWNED)]


def test_podmans_own_request_is_fenced_alike(job):
    rule = {"type": "c", "major": 226, "allow": True}
    body = {"device_cgroup_rule": [rule], "devices": [{"path": "/dev/fuse"}], "env": {"ROCR_VISIBLE_DEVICES": "3,4"}}
    document = fenced(job, LibpodSpec, json.dumps(body))
    assert [device["path"].rpartition("/")[2] for device in document["devices"]] == ["fuse", "kfd", *OWNED]
    assert document["device_cgroup_rule"] == [] and document["env"]["ROCR_VISIBLE_DEVICES"] == "0,1"


KEYS = st.sampled_from(
    [
        "HostConfig",
        "Devices",
        "DeviceRequests",
        "Binds",
        "Mounts",
        "Env",
        "Labels",
        "Type",
        "Source",
        "Count",
        "devices",
        "env",
    ]
)
WORDS = st.sampled_from(["", "bind", "/dev", "/dev/dri:/x", "ROCR_VISIBLE_DEVICES=9", "\0"])
VALUES = st.recursive(st.none() | st.integers() | WORDS, lambda v: st.lists(v) | st.dictionaries(KEYS, v), max_leaves=8)


@given(st.sampled_from([DockerSpec, LibpodSpec]), st.dictionaries(KEYS, VALUES))
def test_any_body_is_fenced_or_refused_in_words(job, kind, body):
    try:
        assert "renderD130" not in json.dumps(fenced(job, kind, json.dumps(body)))
    except AicrunError as error:
        assert str(error)


@pytest.mark.parametrize("own", [{}, {"DOCKER_HOST": "unix:///run/user/1000/docker.sock"}])
def test_the_users_own_address_comes_back_from_behind_any_number_of_gates(own):
    env = own
    for gate in (GATE, GATE.replace("0123", "3210")):
        env = {name: value for name, value in (env | address.diversion("DOCKER_HOST", gate, env)).items() if value}
        assert env["DOCKER_HOST"] == gate and address.ungated(env) == own
    assert address.ungated(env | {"DOCKER_HOST": "ssh://far"}) == {"DOCKER_HOST": "ssh://far"}


def test_a_builders_saved_address_and_the_choice_of_it_are_mended(tmp_path):
    (tmp_path / "instances").mkdir()
    (tmp_path / "instances/kept").write_text(f'{{"Nodes":[{{"Endpoint":"{GATE}"}},{{"Endpoint":"ssh://far"}}]}}')
    (tmp_path / "current").write_text(f'{{"Key":"{GATE}","Name":"","Global":false}}')
    env = {"BUILDX_CONFIG": str(tmp_path)}
    builders.mend(env, "unix:///real", "kept")
    nodes = json.loads((tmp_path / "instances/kept").read_text())["Nodes"]
    assert [node["Endpoint"] for node in nodes] == ["unix:///real", "ssh://far"]
    assert builders.chosen(env, "unix:///real") == "kept"


@pytest.mark.parametrize(
    ("asked", "granted"),
    [
        (Share(), Share((4, 5, 6), (1,), 100, 150)),
        (Share((5, 9), (0, 1), 40), Share((5,), (1,), 40, 80)),
        (Share((0, 1), (0,), 500, -1, 200), Share((4, 5), (1,), 100, 150, 100)),
        (Share(memory=40, with_swap=40), Share((4, 5, 6), (1,), 40, 40)),
    ],
)
def test_a_container_gets_no_more_than_the_job_has_or_than_it_asks_for(asked, granted):
    assert Share((4, 5, 6), (1,), 100, 150).narrowed(asked) == granted


def test_sizes_are_read_as_engines_read_them():
    assert [share.size(word) for word in ("", "512", "2k", "1.5GiB", "3 mb", "-1")] == [
        0,
        512,
        2048,
        3 << 29,
        3 << 20,
        -1,
    ]
    with pytest.raises(UsageError, match="not a size"):
        share.size("lots")
