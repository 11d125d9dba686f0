"""The routers, and a pass in which tokens really leave at them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from quant.kernels import RMSNorm, linear, linears
from quant.transfers import upload
from quant.weights import Weight

EPS = 1e-6
# The first tokens are attention's sinks, and every later one depends on their K and V.
FIRST_POSITION = 4


class Router(NamedTuple):
    """Both parts read a layer's output, scaled to an RMS of 1.

    Attributes:
        down, up: `up(silu(down(x)))` is the log-odds that leaving here gives the model's own token.
        lens: maps it to the last layer's output.
        reach: log-odds that it has hardly ever passed. It is not asked at a higher threshold.
    """

    norm: RMSNorm
    down: Weight
    up: Weight
    lens: Weight
    reach: float

    def odds(self, x: torch.Tensor) -> list[float]:
        """For `x` `[tokens, hidden]`. It waits for a GPU."""
        inner = F.silu(linears(x, (self.down,), self.norm)[0])
        return linear(inner, self.up)[:, 0].tolist()

    def final(self, x: torch.Tensor) -> torch.Tensor:
        """What the final norm gets in place of the last layer's output. Both `[tokens, hidden]`."""
        return linears(x, (self.lens,), self.norm)[0]


def shapes(hidden: int, width: int) -> dict[str, tuple[int, ...]]:
    """The stored tensors of one router. Each is stacked with the others'."""
    matrices = {"down": (width, hidden), "up": (1, width), "lens": (hidden, hidden)}
    biases = {f"{name}_bias": shape[:1] for name, shape in matrices.items()}
    return matrices | biases | {"reach": ()}


def routers_of(
    layer_ids: Sequence[int], tensors: Mapping[str, torch.Tensor], like: torch.Tensor
) -> dict[int, Router]:
    """By the layer that they follow. `like` has the activations' device and dtype."""
    norm = RMSNorm(like.new_ones(tensors["lens"].shape[-1]), EPS)

    def weight(name: str, at: int) -> Weight:
        matrix = tensors[name][at] if like.is_cpu else tensors[name][at].to(like)
        return Weight(matrix, tensors[f"{name}_bias"][at].to(like))

    return {
        layer: Router(norm, weight("down", at), weight("up", at), weight("lens", at), reach)
        for at, (layer, reach) in enumerate(zip(layer_ids, tensors["reach"].tolist(), strict=True))
    }


def log_odds(chance: float) -> float:
    return math.log(chance / (1 - chance)) if chance < 1 else math.inf


class Exits:
    """A token leaves `depth` layers at the first router whose chance is above `threshold`.

    Attributes:
        left_out: the layers that all tokens so far would have skipped in passes of their own.
    """

    def __init__(self, routers: Mapping[int, Router], depth: int, threshold: float) -> None:
        self.depth, self.least, self.left_out = depth, log_odds(threshold), 0
        self.routers = {layer: x for layer, x in routers.items() if x.reach > self.least}

    def begin(self, positions: Sequence[int]) -> "ExitPass":
        return ExitPass(self, positions)


class ExitPass:
    """The `Shortcut` of one pass, for tokens at these `positions`.

    A token that has left keeps its state, from which each later layer computes its K and V. So its
    result does not depend on the pass's other tokens, and a layer is skipped once all have left.

    Attributes:
        skipped: the layers that were not run, times the tokens.
    """

    def __init__(self, exits: Exits, positions: Sequence[int]) -> None:
        self._exits, self._may_leave = exits, [at >= FIRST_POSITION for at in positions]
        self._staying, self.skipped = len(positions), 0
        self.first = min(exits.routers, default=exits.depth)
        # Whether each token has left, `[tokens, 1]`, and then its `Router.final`.
        self._left: tuple[torch.Tensor, torch.Tensor] | None = None

    def layer(
        self,
        index: int,
        x: torch.Tensor,
        run: Callable[[torch.Tensor], torch.Tensor],
        fill: Callable[[torch.Tensor], object],
    ) -> torch.Tensor:
        if self._staying:
            x = x.where(self._left[0], run(x)) if self._left else run(x)
            if router := self._exits.routers.get(index):
                self._exits.left_out += self._route(router, x) * (self._exits.depth - 1 - index)
        else:
            fill(x)
            self.skipped += len(x)
        if self._left and index == self._exits.depth - 1:
            return self._left[1].where(self._left[0], x)
        return x

    def _route(self, router: Router, x: torch.Tensor) -> int:
        """Returns how many tokens leave."""
        pairs = zip(self._may_leave, router.odds(x), strict=True)
        if not any(leaves := [may and odds > self._exits.least for may, odds in pairs]):
            return 0
        self._may_leave = [
            may and not has for may, has in zip(self._may_leave, leaves, strict=True)
        ]
        self._staying -= sum(leaves)
        now, final = upload(leaves, x.device, torch.bool)[:, None], router.final(x)
        self._left = (
            (now | self._left[0], final.where(now, self._left[1])) if self._left else (now, final)
        )
        return sum(leaves)
