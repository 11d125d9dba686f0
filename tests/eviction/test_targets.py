"""The training targets and the memory, against their formulas written out in full."""

import pytest
import torch
from torch.testing import assert_close

from kvcache.eviction.policies import kvpop, kvzap
from kvcache.eviction.policies.kvpop import CELL, remember
from kvcache.eviction.policy import Tokens
from kvcache.eviction.rule import Rule
from kvcache.eviction.training import future, kvzip, spool

CPU = torch.device("cpu")


def attention_map(queries, keys):
    logits = torch.einsum("qgd,kgd->gqk", queries, keys.repeat_interleave(3, 1)) * 0.3
    return logits.masked_fill(torch.ones_like(logits).triu(1).bool(), -torch.inf).softmax(-1)


def test_kvzip_plus():
    queries, (keys, values) = torch.randn(330, 6, 16), torch.randn(2, 330, 2, 16)
    hidden, output = torch.randn(330, 20), torch.randn(20, 6 * 16)
    sizes = torch.einsum("hgd,kgd->gkh", output.view(20, 6, 16), values.repeat_interleave(3, 1))
    weighted = (
        attention_map(queries, keys) * sizes.norm(dim=2)[:, None] / hidden.norm(dim=1)[:, None]
    )
    expected = weighted[:, 170:320, 5:155].reshape(2, -1, 150).amax(1).log().T
    metrics, places = kvzip.value_metrics(output, 6), (range(5, 155), range(170, 320))
    assert_close(kvzip.scores(queries, keys, values, hidden, 0.3, metrics, *places), expected)


@pytest.mark.parametrize("window", [0, 37])
def test_future_attention(window):
    queries, keys = torch.randn(300, 6, 16), torch.randn(300, 2, 16)
    weights = attention_map(queries, keys)
    means = torch.stack([weights[:, t + window :, t].mean(1) for t in range(300 - window)], 1)
    scores = future.scores(queries, keys, 0.3, window)
    assert_close(scores[:, : 300 - window], means.view(2, 3, -1).amax(1).log())
    assert scores.isfinite().all()


def test_the_memory_in_chunks_is_the_recurrence():
    (queries, keys, values), (opens, keeps) = torch.randn(3, 150, CELL), torch.randn(2, 150, 1)
    cell, normaliser, expected = torch.zeros(CELL, CELL), torch.zeros(CELL), []
    for q, k, v, i, f in zip(
        queries, keys, values, opens.sigmoid(), (keeps + 3).sigmoid(), strict=True
    ):
        cell = f * cell + i * torch.outer(k, v) / CELL**0.5
        normaliser = f * normaliser + i * k / CELL**0.5
        expected.append(q @ cell / (q @ normaliser).abs().clamp(min=1))
    readings, memory = remember(
        torch.zeros(CELL, CELL + 1), queries, keys, values, opens, keeps + 3
    )
    assert_close(readings, torch.stack(expected), atol=1e-3, rtol=1e-3)
    assert_close(memory[:, :-1], cell, atol=1e-4, rtol=1e-4)


def test_a_token_meets_the_older_one_at_the_cut_off():
    priorities = torch.randn(200)
    rivals = kvpop.cut_offs(priorities, torch.full((200,), 0.25))
    for token, older in ((64, 64), (127, 64), (199, 192)):
        assert rivals[token - 64] == priorities[:older].argsort(descending=True)[older // 4]
    right, wrong = (kvpop.keep_or_drop_loss(x * priorities, priorities, rivals) for x in (50, -50))
    assert right < 0.05 < 10 < wrong


def test_spooled_examples_come_back_joined(monkeypatch):
    examples = [(torch.randn(2, n, 3, 4).bfloat16(), torch.randn(2, 5, n).mT) for n in (7, 1, 30)]
    joined = [torch.cat(parts, 1) for parts in zip(*examples, strict=True)]
    assert_close(spool.spooled(iter(examples)), joined, rtol=0, atol=0)
    monkeypatch.setattr(spool, "TemporaryFile", lambda: open("/dev/full", "wb"))  # noqa: SIM115
    with pytest.raises(OSError, match="No space left on device; set TMPDIR"):
        spool.spooled(examples)


def correlation(guessed, wanted):
    return float(torch.corrcoef(torch.stack((guessed.flatten(), wanted.flatten())))[0, 1])


@pytest.mark.parametrize("is_deep", [False, True])
def test_kvzap_learns_a_rule_from_inputs_of_any_scale(is_deep):
    def example():
        x = torch.randn(2, 3000, 128)
        scores = x[..., :3] - 5 + is_deep * x[..., 3:6].abs()
        return x * torch.logspace(-1, 2, 128) + 3, scores

    policy = kvzap.fit(*spool.spooled(example() for _ in range(8)), is_deep, CPU, lambda *_: None)
    x, scores = example()
    assert (policy.features(Tokens(x, x, x))[..., 0].mT - scores).std() < (0.5 if is_deep else 0.05)


@pytest.mark.slow
def test_only_the_delayed_scorer_learns_what_later_tokens_tell():
    """A token matters if its key says so, and if the text after it is of one kind."""

    def example():
        keys, values = torch.randn(2, 1, 1024, 2, 8)
        kind = torch.randn(1, 8, 2).sign().repeat_interleave(128, 1)
        values[..., 0] = kind + 3 * values[..., 0]
        return kvpop.Example(10 * keys + 5, values, (keys[..., 0] + kind.roll(-8, 1)).mT)

    examples, held_out, found = [example() for _ in range(24)], example(), []
    for is_delayed in (False, True):
        policy = kvpop.fit(examples, Rule(4, 64), is_delayed, CPU, lambda *_: None)
        notes = policy.features(Tokens(held_out.keys, *held_out[:2]))
        guessed = policy.score(notes, None, 32 * is_delayed)[0][..., :900]
        found.append(correlation(guessed, held_out.scores[..., :900]))
    assert 0.6 < found[0] < found[1] - 0.05
