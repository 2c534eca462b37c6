"""Conversion of PaPaGei's published PyTorch weights to the parameters of `models.resnet`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from wfm_jax.core.schema import RunConfig
from wfm_jax.data.model_inputs import InputSpec
from wfm_jax.data.normalization import Normalization
from wfm_jax.models.resnet import SIZES
from wfm_jax.signals.preprocessing import Preprocessing

type StateDict = Mapping[str, np.ndarray]

# For each morphology head: its number in PaPaGei's names, and the index of an expert's last layer.
_HEAD_LAYOUTS = {"ipa": (1, 2), "sqi": (2, 3)}
_EXPERT_COUNT = 3


def infer_recipe(state_dict: StateDict) -> tuple[str, dict[str, Any]]:
    """Return the recipe name and the config overrides that build the model of `state_dict`."""
    width = len(state_dict["first_block_conv.conv.weight"])
    depth = len(_list_block_indices(state_dict))
    size_names = [name for name, size in SIZES.items() if size == (width, depth)]
    overrides: dict[str, Any]
    if size_names:
        overrides = {"model.size": size_names[0]}
    else:
        overrides = {"model.width": width, "model.depth": depth}
    overrides["model.embedding"] = len(state_dict["dense.weight"])
    return "papagei-s" if _has_morphology_heads(state_dict) else "papagei-p", overrides


def make_input_spec(config: RunConfig) -> InputSpec:
    """Return PaPaGei's inputs: one PPG channel, preprocessed by `config` and only clipped."""
    identity = Normalization([False], [0.0], [1.0], config.data.clip)
    return InputSpec([{"name": "ppg", "unit": ""}], Preprocessing(**config.segments), identity)


def convert_state_dict(state_dict: StateDict) -> dict[str, np.ndarray]:
    """Return the arrays of `state_dict` by state path, such as `params/encoder/stem_bias`."""
    arrays = _convert_batch_norm(state_dict, "first_block_bn", "stem_norm")
    arrays |= _convert_batch_norm(state_dict, "final_bn", "norm")
    encoder_params = {
        "stem": state_dict["first_block_conv.conv.weight"].T,
        "stem_bias": state_dict["first_block_conv.conv.bias"],
        "project/kernel": state_dict["dense.weight"].T,
        "project/bias": state_dict["dense.bias"],
    }
    for block_index in _list_block_indices(state_dict):
        source_block = f"basicblock_list.{block_index}"
        for layer_number, layer_name in ((1, "first"), (2, "second")):
            source_conv = f"{source_block}.conv{layer_number}.conv"
            target = f"block{block_index}/{layer_name}"
            encoder_params[f"{target}_kernel"] = state_dict[f"{source_conv}.weight"].T
            encoder_params[f"{target}_bias"] = state_dict[f"{source_conv}.bias"]
            if (block_index, layer_number) != ("0", 1):  # the first block skips its first norm
                source_norm = f"{source_block}.bn{layer_number}"
                arrays |= _convert_batch_norm(state_dict, source_norm, f"{target}_norm")
    arrays |= {f"params/encoder/{name}": array for name, array in encoder_params.items()}
    if _has_morphology_heads(state_dict):
        arrays |= _convert_morphology_heads(state_dict)
    return arrays


def _list_block_indices(state_dict: StateDict) -> list[str]:
    return sorted({key.split(".")[1] for key in state_dict if key.startswith("basicblock_list.")})


def _has_morphology_heads(state_dict: StateDict) -> bool:
    return "gating_network_1.0.weight" in state_dict


def _convert_batch_norm(state_dict: StateDict, source: str, target: str) -> dict[str, np.ndarray]:
    return {
        f"params/encoder/{target}/scale": state_dict[f"{source}.weight"],
        f"params/encoder/{target}/bias": state_dict[f"{source}.bias"],
        f"buffers/batch_stats/encoder/{target}/mean": state_dict[f"{source}.running_mean"],
        f"buffers/batch_stats/encoder/{target}/var": state_dict[f"{source}.running_var"],
    }


def _convert_morphology_heads(state_dict: StateDict) -> dict[str, np.ndarray]:
    """Concatenate the experts of each mixture-of-experts head, and convert its gate."""
    arrays = {}
    for head, (head_number, last_layer) in _HEAD_LAYOUTS.items():
        source_by_target = {
            "experts/kernel": "0.weight",
            "experts/bias": "0.bias",
            "out": f"{last_layer}.weight",
            "out_bias": f"{last_layer}.bias",
        }
        for target, source in source_by_target.items():
            experts = [
                state_dict[f"expert_layers_{head_number}.{expert}.{source}"]
                for expert in range(_EXPERT_COUNT)
            ]
            arrays[f"params/{head}/{target}"] = np.concatenate(experts).T
        gate = f"gating_network_{head_number}.0"
        arrays[f"params/{head}/gate/kernel"] = state_dict[f"{gate}.weight"].T
        arrays[f"params/{head}/gate/bias"] = state_dict[f"{gate}.bias"]
    return arrays
