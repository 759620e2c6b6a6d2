"""Keeping compiled programs between runs."""

import jax

from sut.user_cache import user_cache

LARGEST_BYTES = 2**31


def keep_compiled_programs() -> None:
    """Unless the user has chosen a folder through JAX's own settings."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(user_cache() / "compiled"))
        jax.config.update("jax_compilation_cache_max_size", LARGEST_BYTES)
