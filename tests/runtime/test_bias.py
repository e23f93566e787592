from hypothesis import given, settings
from hypothesis import strategies as st

from cake_runtime.bias import Bias
from cake_runtime.link.messages import encode

tokens, values = st.integers(0, 80), st.sampled_from([-1.0, 0.0, 0.5])
changes = st.one_of(
    tokens,
    st.tuples(tokens, values),
    st.dictionaries(tokens, values, max_size=3),
    st.builds(lambda first: dict.fromkeys(range(first, first + 30), 2.0), tokens),
)


@settings(max_examples=100)
@given(st.lists(st.tuples(st.integers(0, 50), changes), max_size=20))
def test_each_copy_behaves_as_a_dict_of_its_own(story):
    pairs = [(Bias({}), {})]
    for index, change in story:
        original, entries = pairs[index % len(pairs)]
        bias, wanted = Bias(original), dict(entries)
        for each in bias, wanted:
            match change:
                case int():
                    each.pop(change, None)
                case (token, value):
                    each[token] = value
                case _:
                    each |= change
        for earlier, before in pairs:
            changed, gone = bias.since(earlier)
            assert {t: v for t, v in (before | changed).items() if t not in gone} == wanted
        pairs.append((bias, wanted))
    for bias, wanted in pairs:
        assert bias == wanted and (len(bias), bool(bias)) == (len(wanted), bool(wanted))
        assert sorted(zip(*bias.as_arrays(), strict=True)) == sorted(wanted.items())
        assert encode(bias) == encode(wanted)


def test_a_step_touches_only_what_has_changed(monkeypatch):
    earlier = Bias(dict.fromkeys(range(1000), 1.0)) | {1: 2.0}
    monkeypatch.delattr(Bias, "as_dict")
    later = earlier | {2: 3.0, 1000: 4.0}
    assert later.since(earlier) == ({2: 3.0, 1000: 4.0}, []) and len(later.as_arrays()[0]) == 1001
