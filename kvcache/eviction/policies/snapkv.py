"""SnapKV (arXiv 2404.14469): keeps the tokens that recent queries attend to, and neighbours."""

import torch
import torch.nn.functional as F

from kvcache.eviction.policy import Policy

POOLING_WIDTH = 7


class SnapKV(Policy):
    query_window = 32

    def score_keys(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        count = queries.shape[2]
        logits = (queries.flatten(1, 2) @ keys.mT).unflatten(1, (-1, count))
        logits[..., -count:] += logits.new_full((count, count), -torch.inf).triu(1)
        # The log of the summed attention weights, since most weights would underflow float16.
        votes = logits.log_softmax(-1).logsumexp((1, 2))
        return F.max_pool1d(votes, POOLING_WIDTH, stride=1, padding=POOLING_WIDTH // 2)
