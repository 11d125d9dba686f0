"""Collects a policy's features and queries during one forward, layer by layer."""

import itertools
from collections.abc import Sequence

import torch

from kvcache.eviction.policy import Policy, Tokens
from kvcache.kernels import Decoder
from kvcache.layer import LayerSpec, full_attention_layers


class ScoreBuffer:
    """Layers are identified by their index in the model. Sliding-window layers are ignored.

    Args:
        features: float32 `[layers, heads, tokens, feature_size]`, to be filled.
        queries: `[layers, query_heads, n, dim]`, to be filled if the policy reads any.
        query_tokens: the n tokens whose queries are kept.
        is_deferred: whether the policy runs once for all layers, in `close`. For a few tokens that
            takes far fewer calls; for many it would take too much memory.
    """

    def __init__(
        self,
        policy: Policy,
        specs: Sequence[LayerSpec],
        features: torch.Tensor,
        queries: torch.Tensor | None,
        query_tokens: torch.Tensor | slice,
        is_deferred: bool,
    ) -> None:
        self._policy, self._features, self._is_deferred = policy, features, is_deferred
        self._queries, self._query_tokens = queries, query_tokens
        self._places = {index: place for place, index in enumerate(full_attention_layers(specs))}
        self._spec, self._scales = specs[min(self._places)], [1.0] * len(self._places)
        self._inputs: torch.Tensor | None = None
        self._widths: Sequence[int] = ()

    def add(
        self,
        index: int,
        hidden: torch.Tensor,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float,
    ) -> None:
        """`hidden` is `[tokens, hidden]`, and the others `[tokens, their heads, dim]`."""
        if (place := self._places.get(index)) is None:
            return
        like = self._features
        if self._is_deferred:
            parts = [part.flatten(1).to(like) for part in (hidden, queries, keys, values)]
            torch.cat(parts, 1, out=self._row(place, [part.shape[1] for part in parts], scale))
            return
        layer = slice(place, place + 1)
        tokens = Tokens(*(part[None].to(like) for part in (hidden, keys, values)))
        self._features[layer] = self._policy.features(tokens, layer)
        if self._queries is not None:
            self._queries[place] = (
                queries.to(like.device)[self._query_tokens].transpose(0, 1) * scale
            )

    def inputs_for(self, index: int, decoder: Decoder) -> torch.Tensor | None:
        """Replaces `add` in a deferred forward: returns the `inputs` for `decode_layer` to fill."""
        if (place := self._places.get(index)) is None:
            return None
        query, key = decoder.query, decoder.key
        widths = (query.inputs, query.outputs, key.outputs, key.outputs)
        return self._row(place, widths, decoder.scale)

    def fill(self, features: torch.Tensor, queries: torch.Tensor | None) -> None:
        """Takes what another buffer's `close` gave for these tokens, and for padding after them."""
        self._inputs = None
        for own, given in ((self._features, features), (self._queries, queries)):
            if own is not None and given is not None:
                own.copy_(given[:, :, : own.shape[2]])

    def close(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Runs the policy if it was deferred, and returns the features and the queries."""
        if self._inputs is None:
            return self._features, self._queries
        hidden, *parts = self._inputs.split(list(self._widths), -1)
        dims = (self._spec.dim, self._spec.dim, self._spec.value_dim)
        queries, keys, values = (x.unflatten(-1, (-1, n)) for x, n in zip(parts, dims, strict=True))
        if self._queries is not None:
            # A tensor of the scales would be a copy from the host, which no graph can hold.
            first = 0
            for scale, run in itertools.groupby(self._scales):
                layers = slice(first, first := first + len(list(run)))
                self._queries[layers] = queries[layers].transpose(1, 2) * scale
        return self._policy.features(Tokens(hidden, keys, values)), self._queries

    def _row(self, place: int, widths: Sequence[int], scale: float) -> torch.Tensor:
        if self._inputs is None:
            layers, _, tokens, _ = self._features.shape
            self._inputs = self._features.new_empty(layers, tokens, sum(widths))
            self._widths = widths
        self._scales[place] = scale
        return self._inputs[place]
