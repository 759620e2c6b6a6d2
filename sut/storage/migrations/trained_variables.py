"""Before format 3, every variable of a user's part was trained, even one that is no `nnx.Param`.

The optimiser's state then has entries for them, which it no longer needs.
"""

import jax
from jaxtyping import PyTree


def only(stored: PyTree, needed: PyTree) -> PyTree:
    """The leaves of `stored` that `needed` has too."""
    by_path = dict(jax.tree.leaves_with_path(stored))
    return jax.tree.map_with_path(lambda path, _: by_path[path], needed)
