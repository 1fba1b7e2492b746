import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nbloader.storage.listing import PackedStrings


@given(st.lists(st.text(max_size=5), min_size=1, max_size=8), st.data())
def test_taking_packed_strings_is_indexing_a_list(strings, data):
    rows = data.draw(st.lists(st.integers(0, len(strings) - 1)))
    assert list(PackedStrings.of(strings).take(np.array(rows))) == [strings[row] for row in rows]


def test_taking_more_rows_than_one_chunk():
    strings, rows = [str(number) for number in range(20_000)], np.random.default_rng(0).permutation(20_000)
    assert list(PackedStrings.of(strings).take(rows)) == [strings[row] for row in rows]


def test_packed_strings_compare_and_print_as_a_list_does():
    packed = PackedStrings.of(["a", "é"])
    assert packed == ["a", "é"] and packed == PackedStrings.of("aé") and packed != ["a"] and packed != "aé"
    assert repr(packed) == "['a', 'é']"
    assert repr(PackedStrings.of("x" * 2000)).endswith("'x', 'x', and 1,990 more]")
