"""More labelled pairs for each formula encoded, from pairing the formulas of a batch anew."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, UInt

from sut.config import Config
from sut.config.part_settings import CrossedPairsSettings
from sut.kernels.arrays import merge_axes
from sut.model import PADDING, Transformer
from sut.model.extra_loss import BatchLoss, ForwardPass, Mean
from sut.model.pairs import Sides
from sut.tasks.logic.formulas import IDS, TABLES, TOKENS
from sut.tasks.logic.truth_tables import evaluate

CANDIDATES_PER_PARTNER = 8
# In bytes, which floats hold exactly.
_VARIABLES = np.array([list(TABLES.get(token, 0).to_bytes(8)) for token in TOKENS], np.uint8)


class Formulas(NamedTuple):
    """The left one and the right one of each row."""

    states: Float[Array, "batch 2 width"]
    tables: Float[Array, "batch 2 bytes"]
    real: Float[Array, "batch 2"]


class CrossedPairs(BatchLoss):
    """The classifier's cross-entropy on the new pairs. The model sees only their labels."""

    # It cannot derive from the base's, since configs are checked without importing the model.
    Settings = CrossedPairsSettings  # type: ignore[assignment]

    @classmethod
    def check(cls, config: Config) -> None:
        data = config.data
        if (data.task, data.notation) != ("logic", "prefix"):
            raise ValueError(
                "crossed-pairs needs logic with data.notation=prefix. Set that, or leave it out "
                "of loss.extra"
            )
        if config.model.pair_encoder == "joint":
            raise ValueError(
                "crossed-pairs needs each formula encoded by itself. Set "
                "model.pair_encoder=siamese, or leave it out of loss.extra"
            )

    def features(self, forward: ForwardPass) -> Formulas:
        source = forward.source
        # Each formula is read at the marker before it.
        row, separator = jnp.arange(len(source))[:, None], Sides.of(source, IDS["<sep>"]).boundary
        marker = jnp.stack([jnp.zeros_like(separator), separator], axis=1)
        real = jnp.broadcast_to(source[:, :1] != PADDING, marker.shape)
        states = jnp.where(real[..., None], forward.stacks["encoder"].states[row, marker], 0)
        tables = evaluate(source, _VARIABLES)[row, marker + 1]
        return Formulas(states, tables.astype(float), real.astype(float))

    def batch_sums(self, features: Formulas, model: Transformer) -> Mean:
        assert model.pair_encoder is not None
        # The left formulas, then the right ones.
        states, tables, real = jax.tree.map(lambda x: merge_axes(x.swapaxes(0, 1), 2), features)
        tables, real = tables.astype(np.uint8), real > 0

        partners = choose_partners(tables, real, self.settings.partners)
        left, right = jnp.repeat(jnp.arange(len(real)), partners.shape[1]), partners.ravel()
        logits = model.classifier(model.pair_encoder(states[left], states[right]))
        labels = relations(tables[left], tables[right])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        counted = real[left] & real[right]
        return Mean(jnp.where(counted, losses, 0).sum(), counted.sum(dtype=float))


def choose_partners(
    tables: UInt[Array, "formulas words"], real: Bool[Array, " formulas"], count: int
) -> Int[Array, "formulas partners"]:
    """The real ones that follow each formula. Half of the places go first to labels other than `#`.

    Where there are too few, the places that are left hold a formula that is not real.
    """
    formulas, reals = len(tables), real.sum()
    offsets = jnp.arange(1, min(formulas, CANDIDATES_PER_PARTNER * count + 1))[None]
    # The ring leaves out empty rows, since their number depends on the mesh.
    ring, place = jnp.argsort(~real, stable=True), real.cumsum()[:, None] - 1
    candidates = ring[jnp.where(offsets < reals, (place + offsets) % jnp.maximum(reals, 1), -1)]
    related = real[candidates] & (relations(tables[:, None], tables[candidates]) != IDS["#"])
    first = related & (related.cumsum(1) <= count // 2)
    order = jnp.argsort(jnp.select([first, real[candidates]], [0, 1], 2), axis=1, stable=True)
    return jnp.take_along_axis(candidates, order[:, :count], axis=1)


def relations(
    x: UInt[Array, "*#pairs words"], y: UInt[Array, "*#pairs words"]
) -> Int[Array, " *pairs"]:
    """As `formulas.relation`, on arrays."""
    subset, superset, disjoint, covering = (
        (region == 0).all(-1) for region in (x & ~y, ~x & y, x & y, ~x & ~y)
    )
    labels = {
        "=": subset & superset,
        "<": subset,
        ">": superset,
        "^": disjoint & covering,
        "|": disjoint,
        "v": covering,
    }
    return jnp.select(list(labels.values()), [IDS[label] for label in labels], IDS["#"])
