import random

from hypothesis import given, settings
from hypothesis import strategies as st

from drafters.base import Request
from drafters.sources.lookup import SUFFIX_LENGTHS, Lookup


def draft_for(context, limit=4, lookup=None, row=0):
    return (lookup or Lookup()).propose({row: Request(context, limit, None)}).get(row)


def test_the_longest_match_wins_over_the_latest():
    assert draft_for(list("abcXYZW-bcQRST-abc")).tokens == list("XYZW")


def test_a_new_token_gets_no_draft():
    assert draft_for(list("abcabd")) is None


def test_a_short_period_fills_the_block():
    assert draft_for(list("x-ababa"), 5).tokens == list("babab")


def test_a_copy_is_followed_past_a_passage_that_repeats():
    text = "def first(): return shared_tail + 1; def second(): return shared_tail + 2;"
    assert draft_for(list(text + text[: text.index("1")]), 1).tokens == ["1"]


def test_confidence_grows_with_the_match():
    short, long = (draft_for(list("abcdefghijklmnop-" + tail)) for tail in ("k", "abcdefghijk"))
    assert short.tokens == long.tokens
    assert 0 < short.confidences[0] < short.confidences[3] < long.confidences[0] < 1


def test_rows_do_not_see_each_other():
    lookup = Lookup()
    draft_for(list("abcd"), lookup=lookup, row=0)
    assert draft_for(list("xxxxab"), lookup=lookup, row=1) is None


@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=60), st.integers(1, 9))
def test_a_draft_follows_a_match_as_long_as_any_indexed_one(context, step):
    lookup = Lookup()
    for end in range(1, len(context), step):
        draft_for(context[:end], lookup=lookup)
    followers = (
        {context[end] for end in range(n, len(context)) if context[end - n : end] == context[-n:]}
        for n in SUFFIX_LENGTHS
    )
    longest, draft = next(filter(None, followers), None), draft_for(context, lookup=lookup)
    assert draft.tokens[0] in longest if longest else draft is None


def test_a_round_reads_no_more_of_a_long_context():
    class Counting(list):
        reads = 0

        def __getitem__(self, index):
            item = super().__getitem__(index)
            self.reads += len(item) if isinstance(index, slice) else 1
            return item

    def reads_in_a_round(length):
        context, lookup = Counting(random.Random(0).choices(range(50), k=length)), Lookup()
        draft_for(context, lookup=lookup)
        context.append(context[0])
        context.reads = 0
        assert draft_for(context, lookup=lookup)
        return context.reads

    assert reads_in_a_round(50_000) <= reads_in_a_round(200) + 2
