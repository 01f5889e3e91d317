import pytest

from tests.simulation import contract, histories, invariants, planted
from tests.simulation.site import Case, Site


@pytest.mark.parametrize("seed", range(4))
def test_no_history_breaks_an_invariant(seed):
    tally = histories.explore(100, seed)
    assert tally["histories"] >= 100 and tally["undisturbed"] and tally["adopted"], tally


@pytest.mark.parametrize("plant", planted.BUGS)
def test_a_planted_bug_is_caught(plant, monkeypatch):
    plant(monkeypatch.setattr)
    with pytest.raises(invariants.Violation):
        histories.explore(1500, shrink=False, **planted.BUGS[plant])


def test_a_history_can_be_replayed():
    def play():
        site = Site(Case(seed=7, client="runner", duration=40, repo=True))
        try:
            site.crash("session", 6)
            invariants.in_the_end(site)
            return site.closed_at, site.slurm.accepted, len(site.record.terms())
        finally:
            site.close()

    first = play()
    assert first == play() and first[2] == 2


@pytest.mark.parametrize("clause", contract.CLAUSES)
def test_the_fake_scheduler_keeps_the_contract(clause):
    contract.Fake().run(contract.CLAUSES[clause])
