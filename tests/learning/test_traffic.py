"""From rounds to transcripts, and the bounded buffer that they go to."""

import collections
import itertools
import random

import pytest
import torch

from accel.train.online import messages
from drafters.online import recording, replay
from drafters.online.recording import CONTEXT_TOKENS, PART_TOKENS, Row, Transcript
from drafters.online.replay import Replay
from drafters.train.examples import TEACHER_TOKENS, Example


def features_at(start, count):
    """Each position's features spell it, in two digits that bfloat16 holds."""
    places = torch.arange(start, start + count)
    return torch.stack((places // 64, places % 64), 1)[:, None].float()


def recorded(prompt, answer, cached=0, chunk=100, overrun=0):
    """Token ids are positions. Rounds of three tokens are refused."""
    handed, chance = [], random.Random(0)
    row = Row(1, 2, False, handed.append)
    for start in range(cached, prompt, chunk):
        count = min(chunk, prompt - start)
        row.read(start, range(start, start + count), features_at(start, count))
    at, refused = prompt, set()
    while at < prompt + answer + overrun - 1:
        count = min(chance.choice((1, 3, 32)), prompt + answer + overrun - 1 - at)
        written = list(range(at + 1, at + 1 + count))
        ids = torch.tensor(written)[:, None].expand(-1, TEACHER_TOKENS)
        row.write(at, written, count == 3, features_at(at, count), (ids.float(), ids))
        refused |= set(range(at, at + count)) if count == 3 else set()
        at += count
    row.close(prompt + answer)
    return handed, refused


@pytest.mark.parametrize(
    "case",
    [(10, 50), (700, 50), (700, 50, 690), (2000, 9, 0, 900), (30, 1500), (10, 50, 0, 3, 7)],
    ids=["short", "long prompt", "prefix hit", "large chunks", "long answer", "past the end"],
)
def test_transcripts_hold_each_verified_token_once_beside_its_features(case):
    handed, refused = recorded(*case)
    prompt, answer, cached = (*case, 0)[:3]
    anchors = []
    for transcript in map(messages.unpack_transcript, map(messages.pack_transcript, handed)):
        example, first = transcript.example, int(transcript.example.tokens[0])
        assert example.tokens.tolist() == list(range(first, first + len(example.tokens)))
        assert example.features.float().equal(features_at(first, len(example.tokens) - 1))
        assert example.teacher_ids[:, 0].equal(example.tokens[example.prompt_length :].int())
        own = [first + anchor for anchor in example.anchors]
        assert example.prompt_length == min(CONTEXT_TOKENS, own[0] - cached)
        assert transcript.failed.tolist() == [anchor in refused for anchor in own]
        assert example.nbytes <= recording.row_bytes(1, 2)
        anchors += own
    assert anchors == list(range(prompt, prompt + answer - 1))
    assert len(handed) == 1 + answer // (PART_TOKENS + 1)


def test_an_answer_of_one_token_teaches_nothing():
    assert recorded(10, 1, overrun=1)[0] == []


def transcript(name, is_held_out=False, anchors=200):
    teacher = torch.zeros(anchors + 1, 1)
    tokens = torch.full((anchors + 6,), name)
    example = Example(tokens, torch.zeros(anchors + 5, 1, 2), teacher.int(), teacher)
    return Transcript(example, torch.arange(anchors) % 2 == 0, is_held_out)


def names(examples):
    return [int(example.tokens[0]) for example in examples]


def test_the_buffer_lets_the_oldest_go_by_bytes_and_by_age():
    now, size = [0], transcript(0).example.nbytes
    buffer = Replay(5 * size, lambda: now[0])
    for now[0] in range(8):
        buffer.add(transcript(now[0], is_held_out=now[0] % 4 == 0))
    assert (names(buffer.training), names(buffer.held_out)) == ([3, 5, 6, 7], [4])
    assert buffer.nbytes == 5 * size
    now[0] = replay.KEEP_SECONDS + 5.5
    buffer.trim()
    assert (names(buffer.training), names(buffer.held_out)) == ([6, 7], [])
    now[0] += 2
    buffer.trim()
    assert buffer.nbytes == buffer.credit == 0


def test_pieces_favour_failures_and_new_traffic_and_spare_what_is_held_out():
    buffer = Replay(1 << 30)
    for name in range(40):
        buffer.add(transcript(name, is_held_out=name % 2 == 1))
    assert names(buffer.held_out) == list(range(1, 40, 2))[-replay.HELD_OUT_TRANSCRIPTS :]
    credit, pieces = buffer.credit, list(itertools.islice(buffer.pieces(0), 1000))
    drawn = names(example for example, _ in pieces)
    assert set(drawn) == set(range(0, 40, 2))
    assert sum(name >= 30 for name in drawn) == pytest.approx(500, abs=50)
    assert all(set(anchors) <= set(example.anchors) for example, anchors in pieces)
    failed = collections.Counter((at - 5) % 2 == 0 for _, anchors in pieces for at in anchors)
    assert 1.7 < failed[True] / failed[False] < replay.FAILURE_WEIGHT
    assert buffer.credit == credit - failed.total()
