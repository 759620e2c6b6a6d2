"""A block and sublayers of your own: parallel branches, QK-norm and a gated linear unit.

python own_block.py
sut train text-small data.train=book.txt model.block=parallel --plugin own_block.py
"""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array

import sut
from sut.parts import Attention, Block, FeedForwardSublayer, Live, dense, linear, register


@register("parallel")
class ParallelBlock(Block):
    """Every sublayer reads the same state, and their changes are added up."""

    def forward(self, h: Array, sublayers: dict[str, Callable], live: Live, key: Any) -> Array:
        states = [sublayer(h) for sublayer in sublayers.values()]
        return live.map(lambda h, *states: h + sum(x - h for x in states), h, *states)


@register("qk-norm")
class NormedAttention(Attention):
    def keys_and_values(self, x: Array, live: Live) -> tuple[Array, Array]:
        keys, values = super().keys_and_values(x, live)
        return live.map(normed, keys), values

    def forward(self, x: Array, attend: Callable, live: Live, key: Any) -> tuple[Array, Any]:
        return super().forward(x, lambda q: attend(live.map(normed, q)), live, key)


@register("bilinear")
class Bilinear(FeedForwardSublayer):
    def setup(self, rngs: nnx.Rngs) -> None:
        self.left = linear(self.width, self.config.hidden, dtype=self.dtype, rngs=rngs)
        self.right = linear(self.width, self.config.hidden, dtype=self.dtype, rngs=rngs)
        self.out = linear(self.config.hidden, self.width, dtype=self.dtype, rngs=rngs)

    def __call__(self, x: Array, live: Live, key: Any = None) -> tuple[Array, None]:
        hidden = live.map(jax.lax.mul, dense(self.left, x, live), dense(self.right, x, live))
        return dense(self.out, hidden, live), None


def normed(x: Array) -> Array:
    return x * jax.lax.rsqrt(jax.numpy.square(x).mean(-1, keepdims=True) + 1e-6)


if __name__ == "__main__":
    settings = {"data.length": 3, "data.symbols": 4, "model.width": 32, "model.block": "parallel"}
    settings |= {"model.attention.sublayer": "qk-norm", "model.feed_forward.sublayer": "bilinear"}
    model = sut.train("copy", settings | {"train.updates": 100}, out="runs/own-block")
    print(model.predict(["0 1 4 2 0 ? ? ?"]))
