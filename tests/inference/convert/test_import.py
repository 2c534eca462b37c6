"""`wfm import` on files in PyTorch's format, against a NumPy reference of PaPaGei's network.

`tools/bench papagei` makes the same comparison with the authors' own code.
"""

import io
import os
import pickle
import zipfile

import numpy as np
import pandas as pd
import pytest

import wfm_jax
from wfm_jax import InputError
from wfm_jax.inference.embedder import Embedder
from wfm_jax.training.run import Run

BLOCK_COUNT = 6
KERNEL_SIZE = 3


def make_random_state_dict():
    """Return the weights of a small PaPaGei-P network, whose width doubles in block 4."""
    rng = np.random.default_rng(0)
    state_dict = {}

    def add_layer(name, *shape):
        state_dict[f"{name}.weight"] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        state_dict[f"{name}.bias"] = rng.normal(0, 0.3, shape[0])

    def add_batch_norm(name, width):
        add_layer(name, width)
        state_dict[f"{name}.running_mean"] = rng.normal(0, 0.3, width)
        state_dict[f"{name}.running_var"] = rng.uniform(0.5, 2, width)

    add_layer("first_block_conv.conv", 4, 1, KERNEL_SIZE)
    add_batch_norm("first_block_bn", 4)
    for block in range(BLOCK_COUNT):
        input_width = 8 if block > 4 else 4
        output_width = 8 if block >= 4 else 4
        for layer, width in ((1, input_width), (2, output_width)):
            add_batch_norm(f"basicblock_list.{block}.bn{layer}", width)
            add_layer(f"basicblock_list.{block}.conv{layer}.conv", output_width, width, KERNEL_SIZE)
    add_batch_norm("final_bn", 8)
    add_layer("dense", 12, 8)
    return {name: array.astype("f4") for name, array in state_dict.items()}


def apply_reference_network(state_dict, x):
    def apply_conv(name, x, stride=1):
        length = -(-x.shape[1] // stride)
        padding = max(0, (length - 1) * stride + KERNEL_SIZE - x.shape[1])
        x = np.pad(x, ((0, 0), (padding // 2, padding - padding // 2)))
        kernel = state_dict[f"{name}.conv.weight"]
        terms = (kernel[..., k] @ x[:, k::stride][:, :length] for k in range(KERNEL_SIZE))
        return sum(terms) + state_dict[f"{name}.conv.bias"][:, None]

    def apply_batch_norm_relu(name, x):
        mean, variance, scale, bias = (
            state_dict[f"{name}.{key}"][:, None]
            for key in ("running_mean", "running_var", "weight", "bias")
        )
        return np.maximum((x - mean) / np.sqrt(variance + 1e-5) * scale + bias, 0)

    x = apply_batch_norm_relu("first_block_bn", apply_conv("first_block_conv", x))
    for block in range(BLOCK_COUNT):
        name = f"basicblock_list.{block}"
        stride = 1 + block % 2
        y = apply_batch_norm_relu(f"{name}.bn1", x) if block else x
        y = apply_conv(f"{name}.conv1", y, stride)
        y = apply_conv(f"{name}.conv2", apply_batch_norm_relu(f"{name}.bn2", y))
        if stride == 2:
            x = np.pad(x, ((0, 0), (0, 1)))[:, : 2 * y.shape[1]].reshape(len(x), -1, 2).max(2)
        channel_padding = (len(y) - len(x)) // 2
        x = y + np.pad(x, ((channel_padding, channel_padding), (0, 0)))
    pooled = apply_batch_norm_relu("final_bn", x).mean(1)
    return state_dict["dense.weight"] @ pooled + state_dict["dense.bias"]


def save_torch_checkpoint(path, state_dict):
    """Write the pickle opcodes directly, because PyTorch's classes cannot be imported here."""

    def encode_value(value):
        return pickle.dumps(value, 2)[2:-1]  # without the protocol header and the STOP opcode

    body = io.BytesIO()
    with zipfile.ZipFile(path, "w") as archive:
        for key, (name, array) in enumerate(state_dict.items()):
            archive.writestr(f"archive/data/{key}", array.tobytes())
            storage_id = (
                encode_value("storage") + b"ctorch\nFloatStorage\n" + encode_value(str(key))
            )
            strides = tuple(stride // array.itemsize for stride in array.strides)
            layout = b"".join(map(encode_value, (0, array.shape, strides)))
            body.write(encode_value(f"module.{name}") + b"ctorch._utils\n_rebuild_tensor_v2\n(")
            body.write(b"(" + storage_id + b"tQ" + layout + b"tRs")
        archive.writestr("archive/data.pkl", b"\x80\x02}" + body.getvalue() + b".")
    return path


def test_imported_weights_match_the_reference_network_and_can_be_exported(tmp_path):
    state_dict = make_random_state_dict()
    run = tmp_path / "run"
    checkpoint = save_torch_checkpoint(tmp_path / "papagei.pt", state_dict)
    assert wfm_jax.import_weights(checkpoint, run)["recipe"] == "papagei-p"
    values = np.random.default_rng(1).normal(size=(3, 1, 1250)).astype("f4")
    expected = [apply_reference_network(state_dict, segment) for segment in values]
    np.testing.assert_allclose(Embedder.from_run(Run(run))(values), expected, atol=1e-4)

    wfm_jax.export(run, tmp_path / "export")
    signal = np.sin(np.arange(12_100) / 130)
    np.save(tmp_path / "signal.npy", signal)
    wfm_jax.embed(run, tmp_path / "signal.npy", tmp_path / "embeddings.parquet", rate=1000)
    expected = pd.read_parquet(tmp_path / "embeddings.parquet").filter(like="embedding")
    embeddings = wfm_jax.load(tmp_path / "export").embed(signal, 1000)
    np.testing.assert_allclose(embeddings, expected, atol=1e-5)


def test_invalid_checkpoints_raise_and_execute_no_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    with_code = tmp_path / "code.pt"
    with zipfile.ZipFile(with_code, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"weight": DirectoryCreator()}))
    other_model = save_torch_checkpoint(tmp_path / "other.pt", {"weight": np.zeros(3, "f4")})
    wrong_shape = save_torch_checkpoint(
        tmp_path / "shape.pt", make_random_state_dict() | {"dense.bias": np.zeros(3, "f4")}
    )
    for path, message in (
        (with_code, "mkdir, which is not a tensor"),
        (other_model, "does not hold PaPaGei"),
        (wrong_shape, "project/bias"),
    ):
        with pytest.raises(InputError, match=message):
            wfm_jax.import_weights(path, tmp_path / "run")
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".pt"] * 3
