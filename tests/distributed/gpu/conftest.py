import pytest

from support.cards import ALL_CARDS, COUNT, require_cards


@pytest.fixture(scope="session", autouse=True)
def _require_cards():
    require_cards()


@pytest.fixture(scope="module")
def cards(ranks):
    """One rank on each card, of at most two. `cards.run(function, *args)` returns the function's result on each."""
    return ranks(COUNT, ALL_CARDS)
