import pytest

from knowdo.core.results import Estimate, Figure


@pytest.mark.parametrize(
    ("share", "shown"),
    [
        (0, "0%"),
        (1, "100%"),
        (1 - 1e-12, "100%"),
        (-1e-12, "0%"),
        (0.5, "50%"),
        (0.996, "99.6%"),
        (0.9996, "99.96%"),
        (0.004, "0.4%"),
        (0.0002, "0.02%"),
        (-0.0002, "-0.02%"),
    ],
)
def test_a_share_looks_like_none_or_all_only_if_it_is(share, shown):
    assert Figure(Estimate(share, 0, 1, 10)).number(share) == shown
