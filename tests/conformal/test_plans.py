import numpy as np
import pytest

from conformal.errors import InputError
from conformal.plans import AllRows, Bags, HoldOut, KFold, LeaveOneOut

PLANS = [AllRows(), HoldOut(), LeaveOneOut(), KFold(4), KFold(99), Bags(9), Bags(9, 7, False)]


@pytest.mark.parametrize("plan", PLANS, ids=repr)
def test_subsets_keep_row_order_and_never_hold_a_row_they_serve(plan):
    subsets = plan.draw(23, seed=1)
    for model in range(subsets.n_models):
        seen = subsets.seen(model)
        assert (np.diff(seen) >= 0).all()
        assert sorted({*seen, *subsets.unseen(model)}) == list(range(23))
        assert not set(seen) & set(subsets.unseen(model))


@pytest.mark.parametrize(
    "size, replace, chance", [(100, True, 0.369711), (50, True, 0.608039), (50, False, 0.504950)]
)
def test_the_bag_count_is_binomial(size, replace, chance):
    assert Bags(8, size, replace).get_exclusion_probability(100) == pytest.approx(chance, abs=1e-6)
    counts = [Bags(8, size, replace).draw(100, seed).n_models for seed in range(500)]
    total = round(8 / chance)
    assert np.mean(counts) == pytest.approx(total * chance, abs=0.3)
    assert np.var(counts) == pytest.approx(total * chance * (1 - chance), rel=0.2)


def test_how_often_a_row_is_in_every_bag():
    inside = 1 - Bags(3000).draw(100, seed=0).lacks.mean()
    exact = 1 - (1 - 1 / 100) ** 100
    assert inside == pytest.approx(exact, abs=2e-3)
    draws = [Bags(5).draw(100, seed) for seed in range(200)]
    in_every_bag = np.mean([~subsets.has_held_out_prediction for subsets in draws])
    expected = np.mean([exact**subsets.n_models for subsets in draws])
    assert in_every_bag == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    "make",
    [
        lambda: HoldOut(1.0),
        lambda: KFold(1),
        lambda: KFold(2.5),
        lambda: Bags(0),
        lambda: Bags(size=0),
        lambda: Bags(replace=False).draw(10, 0),
        lambda: Bags(size=10**4).draw(10, 0),
    ],
)
def test_impossible_plans_are_refused(make):
    with pytest.raises(InputError):
        make()
