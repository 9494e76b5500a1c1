from hypothesis import given
from hypothesis import strategies as st

from d3ds.data.lookahead import lookahead


@given(st.lists(st.integers(0, 5)), st.integers(0, 12))
def test_it_keeps_the_order_and_draws_no_more_than_it_must(sizes, depth):
    drawn, yielded = [], []
    items = (drawn.append(index) or index for index in range(len(sizes)))
    for index in lookahead(items, depth, sizes.__getitem__):
        enough = (n for n in range(index + 1, len(sizes)) if sum(sizes[index + 1 : n]) >= depth)
        assert len(drawn) == next(enough, len(sizes))
        yielded.append(index)
    assert yielded == list(range(len(sizes)))
