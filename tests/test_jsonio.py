import json

from hypothesis import given
from hypothesis import strategies as st

from callgate import jsonio

NUMBERS = st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.integers().map(float)
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.text(),
    lambda it: st.lists(it) | st.dictionaries(st.text(), it),
    max_leaves=8,
)


@given(VALUES)
def test_the_canonical_form_is_sorted_ascii_with_whole_floats_as_integers(value):
    whole = json.loads(json.dumps(value), parse_float=lambda text: int(it) if (it := float(text)).is_integer() else it)
    assert jsonio.canonical(value) == json.dumps(whole, sort_keys=True, separators=(",", ":")).encode()
