"""`jax.jit` with the compiler options for each platform, and the persistent compilation cache."""

import functools
import os
from typing import Any

import jax
from jax.sharding import Mesh

from wfm_jax.core.allocator import release_free_memory
from wfm_jax.core.paths import get_cache_directory
from wfm_jax.training.devices.sharding import get_platform

_CPU_OPTIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 1,  # Higher levels compile a third slower, and run no faster.
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_enable_fast_min_max": True,
}
_CPU_OPTIONS_UNOPTIMIZED: dict[str, Any] = {"xla_backend_optimization_level": 0}
_MIN_COMPILE_SECONDS_TO_TRIM = 0.05


def jit_for_platform(mesh: Mesh, function: Any, runs_once: bool = False, **jit_options: Any) -> Any:
    """Return `jax.jit(function, **jit_options)` with the options for the platform of `mesh`.

    A function that `runs_once` is compiled for the shortest compile time.
    """
    _initialize_compiler()
    compiler_options = {}
    match get_platform(mesh):
        case "cpu":
            compiler_options = _CPU_OPTIONS_UNOPTIMIZED if runs_once else _CPU_OPTIONS
        case "gpu":
            # By default, XLA rounds float32 operands to TF32.
            function = jax.default_matmul_precision("highest")(function)
    return jax.jit(function, compiler_options=compiler_options, **jit_options)


@functools.cache
def _initialize_compiler() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", os.fspath(get_cache_directory()))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.monitoring.register_event_duration_secs_listener(_release_compiler_memory)


def _release_compiler_memory(event: str, duration_secs: float, **details: Any) -> None:
    """The compiler frees hundreds of megabytes, which glibc would keep for the whole run."""
    if event.endswith("backend_compile_duration") and duration_secs > _MIN_COMPILE_SECONDS_TO_TRIM:
        release_free_memory()
