"""SGLang's recurrent layers in PyTorch, on one sequence and on any device.

Gated DeltaNet (arXiv 2412.06464) and Mamba-2 (arXiv 2405.21060) decay a matrix for each head, and
add an outer product to it for each token. LFM2's layers have only the convolution.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

CHUNK_TOKENS = 64


class State(NamedTuple):
    """One layer's memory of one sequence, laid out as in SGLang's pool.

    Attributes:
        window: `[channels, taps - 1]`, the convolution's last inputs.
        matrices: `[heads, value_dim, key_dim]`.
    """

    window: torch.Tensor
    matrices: torch.Tensor


# Maps inputs `[tokens, channels]` to outputs `[tokens, ...]`, and advances the state in place.
Mixer = Callable[[torch.Tensor, State], torch.Tensor]


def gated_delta(layer: Any, inputs: torch.Tensor, state: State) -> torch.Tensor:
    """A `Mixer` for a `RadixLinearAttention`. The inputs are q, k, v, the decay and the rate."""
    heads = layer.num_v_heads
    mixed, decay, rate = inputs.float().split([len(state.window), heads, heads], 1)
    mixed = F.silu(_convolve(mixed, layer.conv_weights, layer.bias, state.window))
    pair, values = mixed.split([layer.q_dim + layer.k_dim, layer.v_dim], 1)
    pair = pair.unflatten(1, (-1, layer.head_k_dim))
    pair = pair * (pair.square().sum(2, keepdim=True) + 1e-6).rsqrt()
    decay = -layer.A_log.float().exp() * F.softplus(decay + layer.dt_bias)
    out = _scan(pair, values.unflatten(1, (heads, -1)), decay, state.matrices, rate.sigmoid())
    return (out * layer.head_k_dim**-0.5).to(inputs.dtype)


def mamba(mixer: Any, inputs: torch.Tensor, state: State) -> torch.Tensor:
    """A `Mixer` for a `MambaMixer2`. The inputs are x, B, C and the time step."""
    heads, value_dim, key_dim = state.matrices.shape
    mixed, step = inputs.float().split([len(state.window), heads], 1)
    mixed = F.silu(_convolve(mixed, mixer.conv1d.weight[:, 0], mixer.conv1d.bias, state.window))
    values, pair = mixed.tensor_split([heads * value_dim], 1)
    values, step = values.unflatten(1, (heads, -1)), F.softplus(step + mixer.dt_bias)
    pair = pair.unflatten(1, (2, -1, key_dim)).flip(1).flatten(1, 2)
    out = _scan(pair, values * step[..., None], step * mixer.A, state.matrices)
    return (out + mixer.D[:, None] * values).flatten(1).to(inputs.dtype)


def short_convolution(module: Any, inputs: torch.Tensor, state: State) -> torch.Tensor:
    """A `Mixer` for an `Lfm2ShortConv`."""
    out = _convolve(inputs.float(), module.conv_weight, module.conv_bias, state.window)
    return out.to(inputs.dtype)


def _convolve(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, window: torch.Tensor
) -> torch.Tensor:
    """Causal and depthwise. `inputs` is `[tokens, channels]`, and `weight` `[channels, taps]`."""
    rows = torch.cat((window.T, inputs))
    window.copy_(rows[len(inputs) :].T)
    out = inputs * weight[:, -1]
    for tap in range(window.shape[1]):
        out.addcmul_(rows[tap : tap + len(inputs)], weight[:, tap])
    return out if bias is None else out + bias


def _scan(
    pair: torch.Tensor,
    values: torch.Tensor,
    decay: torch.Tensor,
    matrices: torch.Tensor,
    rate: torch.Tensor | None = None,
) -> torch.Tensor:
    """The recurrence, in chunks. It returns `[tokens, heads, value_dim]`.

    Args:
        pair: `[tokens, 2 * groups, key_dim]`, the queries and then the keys of groups of heads.
        values: `[tokens, heads, value_dim]`.
        decay: `[tokens, heads]`, as logarithms.
        rate: `[tokens, heads]`, for the delta rule: how much of a key's old value is replaced.
    """
    pair = pair.repeat_interleave(2 * len(matrices) // pair.shape[1], 1).transpose(0, 1)
    state, outs = matrices.float(), []
    for start in range(0, len(values), CHUNK_TOKENS):
        chunk = slice(start, start + CHUNK_TOKENS)
        (queries, keys), updates = pair[:, chunk].chunk(2), values[chunk].transpose(0, 1)
        logs = decay[chunk].T.cumsum(1)[..., None]
        # What is left at each token of the chunk's first state, and of each earlier update.
        kept, weights = logs.exp(), (logs - logs.mT).clamp(max=0).exp().tril()
        if rate is not None:
            rates = rate[chunk].T[..., None]
            updates = rates * (updates - kept * (keys @ state.mT))
            if updates.shape[1] > 1:
                overlaps = rates * weights * (keys @ keys.mT)
                updates = torch.linalg.solve_triangular(
                    overlaps, updates, upper=False, unitriangular=True
                )
        outs.append(
            torch.baddbmm(kept * (queries @ state.mT), queries @ keys.mT * weights, updates)
        )
        state.mul_(kept[:, -1:]).baddbmm_(updates.mT, keys * weights[:, -1:].mT)
    if state is not matrices:
        matrices.copy_(state)
    return torch.cat(outs, 1).transpose(0, 1)
