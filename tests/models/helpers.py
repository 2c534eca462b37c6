"""Helpers for the tests of models and objectives."""

import functools

import jax

jit_unoptimized = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
"""`jax.jit` that compiles quickly, for programs that run only a few times."""


def sample_weights(rng, shapes, std):
    """Return normal float32 arrays with the structure of `shapes`, so no bias is 0 or scale 1."""
    return jax.tree.map(lambda leaf: rng.normal(0, std, leaf.shape).astype("f4"), shapes)
