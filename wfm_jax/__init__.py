"""Scaling studies of wearable foundation models. Each `wfm` command is a function here."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"
__all__ = [
    "InputError",
    "as_data_source",
    "caption",
    "classify",
    "connect",
    "demo",
    "embed",
    "export",
    "finetune",
    "fit",
    "import_weights",
    "impute",
    "ingest",
    "inspect",
    "jobset",
    "label",
    "list_recipes",
    "load",
    "mix",
    "outcomes",
    "plan",
    "pretrain",
    "probe",
    "report",
    "retrieve",
    "risk",
    "simulate",
    "study",
    "tfds",
]

from wfm_jax.core.errors import InputError

if TYPE_CHECKING:
    from wfm_jax.api.as_data_source import as_data_source
    from wfm_jax.api.caption import caption
    from wfm_jax.api.classify import classify
    from wfm_jax.api.connect import connect
    from wfm_jax.api.demo import demo
    from wfm_jax.api.embed import embed
    from wfm_jax.api.export import export
    from wfm_jax.api.finetune import finetune
    from wfm_jax.api.fit import fit
    from wfm_jax.api.import_weights import import_weights
    from wfm_jax.api.impute import impute
    from wfm_jax.api.ingest import ingest
    from wfm_jax.api.inspect import inspect
    from wfm_jax.api.jobset import jobset
    from wfm_jax.api.label import label
    from wfm_jax.api.list_recipes import list_recipes
    from wfm_jax.api.load import load
    from wfm_jax.api.mix import mix
    from wfm_jax.api.outcomes import outcomes
    from wfm_jax.api.plan import plan
    from wfm_jax.api.pretrain import pretrain
    from wfm_jax.api.probe import probe
    from wfm_jax.api.report import report
    from wfm_jax.api.retrieve import retrieve
    from wfm_jax.api.risk import risk
    from wfm_jax.api.simulate import simulate
    from wfm_jax.api.study import study
    from wfm_jax.api.tfds import tfds


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    """Import an API function on first use, so that `import wfm_jax` does not import JAX."""
    if name not in __all__:
        raise AttributeError(f"module 'wfm_jax' has no attribute '{name}'")
    return getattr(importlib.import_module(f"wfm_jax.api.{name}"), name)
