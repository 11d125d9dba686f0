"""FlashAttention for sequences laid end to end, with the demands that torch's own kernel makes."""

import itertools

import torch

from tests.card.tensors import aten, stand_in


@stand_in(aten._flash_attention_forward.default)
def attend(queries, keys, values, offsets, key_offsets, most, most_keys, *flags, **options):
    (tokens, heads, dim), reach = queries.shape, options["window_size_left"]
    assert queries.dtype == keys.dtype == values.dtype in (torch.float16, torch.bfloat16)
    assert keys.shape == values.shape == (tokens, keys.shape[1], dim)
    assert dim % 8 == 0 and dim <= 256 and offsets.dtype is torch.int32
    assert flags == (0, True, False) and options["window_size_right"] == 0
    out = torch.full_like(queries, torch.nan)
    log_sums = queries.new_full((heads, tokens), torch.nan, dtype=torch.float32)
    for start, end in () if queries.is_meta else itertools.pairwise(offsets.tolist()):
        assert end - start <= most == most_keys
        q, k, v = (
            x[start:end].float().repeat_interleave(heads // x.shape[1], 1).transpose(0, 1)
            for x in (queries, keys, values)
        )
        age = torch.arange(end - start)[:, None] - torch.arange(end - start)
        hidden = (age < 0) | (age > (reach if reach >= 0 else tokens))
        logits = (q @ k.mT * options["scale"]).masked_fill(hidden, -torch.inf)
        out[start:end] = (logits.softmax(-1) @ v).transpose(0, 1)
        log_sums[:, start:end] = logits.logsumexp(-1)
    return out, log_sums, *(queries.new_empty(0) for _ in range(3))
