"""Import of externally trained weights, as a run with one checkpoint at step 0."""

import os
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import jax
import numpy as np

from wfm_jax.core.errors import InputError
from wfm_jax.core.locking import check_output_directory
from wfm_jax.core.manifests import write_manifest
from wfm_jax.core.paths import Path, PathLike
from wfm_jax.core.schema import RunConfig
from wfm_jax.data.leakage import write_hash_array
from wfm_jax.data.model_inputs import InputSpec
from wfm_jax.inference.convert import papagei
from wfm_jax.inference.convert.torch_checkpoint import read_state_dict
from wfm_jax.training.build import build_train_functions
from wfm_jax.training.devices.sharding import DATA_PARALLEL, format_tree_path, make_mesh
from wfm_jax.training.loop import StepCounters
from wfm_jax.training.manifest import DatasetIdentity, RunManifest, RunMetadata, get_provenance
from wfm_jax.training.run import UNKNOWN_SUBJECTS_WARNING, Run
from wfm_jax.training.storage.checkpoints import open_checkpoint_saver, validate_checkpoint_path
from wfm_jax.training.train_step import count_params


def import_checkpoint(
    checkpoint_path: PathLike,
    output_directory: Path,
    load_recipe: Callable[[str, Mapping[str, Any]], RunConfig],
) -> dict[str, Any]:
    """Convert a PaPaGei checkpoint into a run.

    Args:
        checkpoint_path: A local file that `torch.save` wrote.
        output_directory: A new or empty directory.
        load_recipe: Returns the config of a named recipe, with overrides applied.

    Returns:
        The result of `wfm_jax.import_weights`.
    """
    state_dict = read_state_dict(os.path.expanduser(checkpoint_path))
    try:
        recipe, overrides = papagei.infer_recipe(state_dict)
        arrays = papagei.convert_state_dict(state_dict)
    except (KeyError, ValueError, TypeError) as error:
        raise InputError(
            f"{checkpoint_path} does not hold PaPaGei's ResNet: {error} is missing or has another "
            "shape."
        ) from None
    validate_checkpoint_path(output_directory)
    config = load_recipe(recipe, overrides)
    source_name = os.path.basename(checkpoint_path)
    write_imported_run(
        output_directory, config, papagei.make_input_spec(config), arrays, source_name
    )
    summary = Run(output_directory).get_summary()
    return summary | {"recipe": recipe, "warnings": [UNKNOWN_SUBJECTS_WARNING]}


def write_imported_run(
    output_directory: Path,
    config: RunConfig,
    input_spec: InputSpec,
    arrays: Mapping[str, np.ndarray],
    source_name: str,
) -> None:
    """Write a run that has the given weights, a zero optimizer state and no training subjects.

    Args:
        output_directory: A new or empty directory.
        config: The config that builds the model.
        input_spec: The inputs that the model takes.
        arrays: Every parameter and buffer, by its path in the train state.
        source_name: The name of the file that `arrays` came from, which the run records.

    Raises:
        InputError: If an array is missing, has the wrong shape or is not finite.
    """
    mesh = make_mesh(DATA_PARALLEL)
    functions = build_train_functions(config, input_spec, mesh)

    def load_leaf(path: tuple[Any, ...], abstract: jax.ShapeDtypeStruct) -> jax.Array:
        name = format_tree_path(path)
        array = np.zeros(abstract.shape) if name.startswith("moments/") else arrays.get(name)
        if array is None or array.shape != abstract.shape or not np.isfinite(array).all():
            raise InputError(
                f"{source_name} has no finite array of shape {abstract.shape} for {name}."
            )
        return jax.device_put(array.astype(abstract.dtype), abstract.sharding)

    state = jax.tree.map_with_path(load_leaf, functions.abstract_state)
    check_output_directory(output_directory)
    output_directory.mkdir(parents=True, exist_ok=True)
    with open_checkpoint_saver(output_directory) as save_checkpoint:
        save_checkpoint(state, asdict(StepCounters()))
    write_hash_array(output_directory, np.zeros(0, np.uint64))
    manifest = RunManifest(
        config=config,
        steps=0,
        inputs=asdict(input_spec),
        dataset=DatasetIdentity(fingerprint="", simulated=False),
        facts=RunMetadata(
            params=count_params(state["params"]),
            encoder_params=count_params(state["params"]["encoder"]),
            loss_compares=False,
            imported=source_name,
        ),
        code={},
        provenance=get_provenance(mesh, ""),
    )
    write_manifest(output_directory, "run", manifest.to_json())
