import random
from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drafters.base import Request
from drafters.sources import lookup as lookups
from drafters.sources import suffixes
from drafters.sources.lookup import Lookup
from drafters.sources.suffixes import SUFFIX_LENGTHS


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
    assert draft_for(list((text + text[: text.index("1")]).encode()), 1).tokens == [ord("1")]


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
        for n in reversed(SUFFIX_LENGTHS)
    )
    longest, draft = next(filter(None, followers), None), draft_for(context, lookup=lookup)
    assert draft.tokens[0] in longest if longest else draft is None


class Counting(list):
    """Counts the reads, whatever their length, and the tokens read."""

    calls = reads = 0

    def __getitem__(self, index):
        item = super().__getitem__(index)
        self.calls += 1
        self.reads += len(item) if isinstance(index, slice) else 1
        return item


def test_a_round_reads_no_more_of_a_long_context():
    def reads_in_a_round(length):
        context, lookup = Counting(random.Random(0).choices(range(50), k=length)), Lookup()
        assert any(draft_for(context, lookup=lookup) for _ in range(3))
        context.extend(context[:20])
        draft_for(context, lookup=lookup)
        context.append(context[20])
        context.reads = 0
        assert draft_for(context, lookup=lookup)
        return context.reads

    assert reads_in_a_round(50_000) <= reads_in_a_round(200) + 2


def quoting(rng, vocabulary, length):
    """Random tokens, and copies of earlier passages."""
    text = [0]
    while len(text) < length:
        start = rng.randrange(len(text))
        text += text[start : start + rng.choice([3, 9, 600])]
        text += rng.choices(range(vocabulary), k=rng.choice([0, 1, 40]))
    return text[:length]


@pytest.mark.parametrize("collides", [False, True])
@pytest.mark.parametrize("vocabulary", [1, 2, 6, 50_000])
def test_a_table_gives_the_drafts_of_reading_token_by_token(vocabulary, collides, monkeypatch):
    monkeypatch.setattr(lookups, "CALL_WORK", 1 << 40)
    if collides:
        monkeypatch.setattr(suffixes, "_FACTOR", 1 << 60 | 1)
    rng = random.Random(vocabulary)
    for _ in range(4):
        text, context = quoting(rng, vocabulary, 3000), array("q")
        at_once, by_token = Lookup(), Lookup()
        for count in (700, *[1] * 30, 5, 1023 - 735, 1, 1, 600, *[3] * 30, 1000):
            for token in text[len(context) : len(context) + count]:
                context.append(token)
                expected = draft_for(context, 9, by_token)
            assert draft_for(context, 9, at_once) == expected
        assert at_once._indexes[0]._table
        assert not by_token._indexes[0]._table


@pytest.mark.parametrize(("vocabulary", "length"), [(50_000, 320_000), (2, 4000)])
def test_a_long_prompt_is_spread_over_rounds_and_holds_up_no_short_one(vocabulary, length):
    text = random.Random(0).choices(range(vocabulary), k=length)
    long, lookup, rounds = Counting(text + text[100:160]), Lookup(), 0
    requests = {0: Request(long, 4, None), 1: Request([1, 2, 1], 1, None)}
    while 0 not in (drafts := lookup.propose(requests)):
        assert drafts[1].tokens == [2]
        assert long.calls < 10_000
        long.calls, rounds = 0, rounds + 1
    assert 2 < rounds < 10
    assert drafts[0].tokens == text[160:164] or vocabulary == 2
