"""Count training FLOPs from the jaxpr of the reference route, at each row's real token counts.

A multiply-add is 2 FLOPs, and only matmuls and convolutions count. The backward pass, the teacher
and the loss are included. Padding, remat, kernels and the mesh never affect the count.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, cast

import jax
import numpy as np
from jax import export
from jax.extend import core
from jaxtyping import Int

from wfm_jax.objectives.base import Objective, Tree, apply_objective, initialize_objective
from wfm_jax.training.packing import get_token_set_names, make_abstract_batch

FlopCounter = Callable[[Mapping[str, Int[np.ndarray, " B"]]], int]
"""Maps the size of each token set in each row of a batch to the batch's FLOPs."""

_SYMBOLIC_FUNCTIONS = {
    "max": np.maximum,
    "min": np.minimum,
    "floordiv": np.floor_divide,
    "mod": np.mod,
}
"""The functions that can appear when JAX prints a symbolic dimension."""


def _cache_by_objective[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """`lru_cache`, typed to accept Flax modules, whose annotations omit that they are hashable."""
    return cast("Callable[P, T]", functools.lru_cache(maxsize=64)(function))


def count_jaxpr_flops(jaxpr: Any) -> Any:
    """Return the FLOPs of `jaxpr`: an integer, or an expression in its symbolic dimensions."""
    return sum(_count_equation_flops(equation) for equation in jaxpr.eqns)


def _count_equation_flops(equation: Any) -> Any:
    params = equation.params
    match equation.primitive.name:
        case "dot_general":
            (contracted_axes, _), _ = params["dimension_numbers"]
            lhs_shape = equation.invars[0].aval.shape
            contracted_size = math.prod(lhs_shape[axis] for axis in contracted_axes)
            return 2 * math.prod(equation.outvars[0].aval.shape) * contracted_size
        case "conv_general_dilated":
            kernel_shape = equation.invars[1].aval.shape
            fan_in_axes = params["dimension_numbers"].rhs_spec[1:]
            fan_in = math.prod(kernel_shape[axis] for axis in fan_in_axes)
            multiply_adds = math.prod(equation.outvars[0].aval.shape) * fan_in
            # A strided convolution's gradient dilates its input with zeros, which do not count.
            return 2 * multiply_adds // math.prod(params["lhs_dilation"])
        case name:
            body_flops = sum(map(count_jaxpr_flops, core.jaxprs_in_params(params)))
            return body_flops * params["length"] if name == "scan" else body_flops


def _count_flops_with_gradient(function: Callable[..., Any], *arguments: Any) -> Any:
    """Count the FLOPs of `function` and of its gradient with respect to the first argument."""

    def run_forward_and_backward(first: Any, *rest: Any) -> Any:
        output, vjp = jax.vjp(lambda first: function(first, *rest), first)
        return vjp(output)

    return count_jaxpr_flops(jax.make_jaxpr(run_forward_and_backward)(*arguments).jaxpr)


def _select_float_outputs(outputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in outputs.items() if x.dtype.kind == "f"}


@_cache_by_objective
def get_weight_shapes(objective: Objective) -> tuple[Tree, Tree, Tree]:
    """Return the shapes of the parameters, the buffers and the teacher of `objective`."""
    return jax.eval_shape(
        lambda batch: initialize_objective(objective, jax.random.key(0), batch),
        make_abstract_batch(objective, pack_count=1),
    )


@_cache_by_objective
def make_flop_counter(objective: Objective, row_count: int) -> FlopCounter:
    """Return the counter for batches of `row_count` rows. `objective` is on the reference route."""
    # One trace with symbolic token counts gives the cost of a row as a polynomial in them.
    symbol_names = {name: f"n{index}" for index, name in enumerate(get_token_set_names(objective))}
    symbols = export.symbolic_shape(", ".join(symbol_names.values()))
    one_row = make_abstract_batch(objective, 1, 1, dict(zip(symbol_names, symbols, strict=True)))
    output_shapes: dict[str, jax.ShapeDtypeStruct] = {}

    def compute_float_outputs(*arguments: Any) -> dict[str, Any]:
        outputs, _ = apply_objective(objective, *arguments)
        for name, x in outputs.items():  # Recorded here to save a second trace.
            output_shapes[name] = jax.ShapeDtypeStruct((row_count, *x.shape[1:]), x.dtype)
        return _select_float_outputs(outputs)

    weight_shapes = get_weight_shapes(objective)
    polynomial = _count_flops_with_gradient(compute_float_outputs, *weight_shapes, one_row)
    row_formula = compile(str(polynomial).replace("^", "**"), "<row FLOPs>", "eval")
    loss_flops = _count_flops_with_gradient(
        lambda float_outputs, outputs: objective.loss(outputs | float_outputs),
        _select_float_outputs(output_shapes),
        output_shapes,
    )

    def count_flops(token_counts: Mapping[str, np.ndarray]) -> int:
        values = {symbol: token_counts[name].astype(float) for name, symbol in symbol_names.items()}
        row_flops = eval(row_formula, dict(_SYMBOLIC_FUNCTIONS), values)
        return int(np.broadcast_to(row_flops, row_count).sum()) + loss_flops

    return count_flops
