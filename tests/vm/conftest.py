import pytest

from tests.vm.machines import Machines


@pytest.fixture(scope="session")
def machines():
    with Machines() as machines:
        yield machines


@pytest.fixture
def site(request, machines):
    """The idle machines, with /home mounted as the test's parameter says."""
    machines.mount(getattr(request, "param", "vers=4.2"))
    machines.fresh()
    yield machines
    machines.reset()
