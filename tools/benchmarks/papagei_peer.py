"""The peer's side of papagei.py: the authors' model and functions, from the user's checkout.

Its Python needs torch, pytorch-metric-learning, scikit-learn, pandas, matplotlib and tqdm, and for
the targets pyPPG and dotmap. Batches are already on the device, and are not augmented. Its targets
skip the check for flat windows, the resampling and all writing.
"""

import importlib
import json
import os
import sys
import types
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.integrate
import torch
from harness import time_fastest_call
from papagei import BATCH_SIZE, RAW_SAMPLE_RATE_HZ, WINDOW_SECONDS
from pytorch_metric_learning.losses import NTXentLoss

TIMED_STEPS = 8


def import_peer_module(checkout: str, name: str) -> Any:
    """Stubs replace the imports that the timed functions never use."""
    for unused in ("vitaldb", "torch_ecg", "torch_ecg._preprocessors"):
        sys.modules[unused] = types.SimpleNamespace(VitalFile=None, Normalize=None)
    scipy.integrate.trapz = scipy.integrate.trapezoid
    sys.modules["peer"] = types.ModuleType("peer")
    sys.modules["peer"].__path__ = [str(Path(checkout, name).parent)]
    return importlib.import_module(f"peer.{Path(name).name}")


def build_model(checkout: str) -> torch.nn.Module:
    """Batch norms get random values, so that comparing embeddings tests their import too."""
    torch.manual_seed(0)
    resnet = import_peer_module(checkout, "models/resnet")
    model = resnet.ResNet1DMoE(1, 32, 3, 2, 1, 18, 512, n_experts=3)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            module.running_var.uniform_(0.5, 1.5)
            module.weight.data.uniform_(0.5, 1.5)
            module.running_mean.normal_(0, 0.2)
            module.bias.data.normal_(0, 0.2)
    return model


def time_embedding(model: torch.nn.Module, values: torch.Tensor, directory: Path) -> float:
    """Also saves the weights and the embeddings, for the comparison with ours."""

    def embed_windows(batch_size: int) -> np.ndarray:
        with torch.inference_mode():
            return torch.cat([model(batch)[0] for batch in values.split(batch_size)]).numpy()

    model.eval()
    torch.save(model.state_dict(), directory / "peer.pt")
    np.save(directory / "peer_embeddings.npy", embed_windows(BATCH_SIZE))
    durations = [time_fastest_call(partial(embed_windows, size), 2) for size in (32, 64, 256)]
    return len(values) / min(durations)


def time_training(
    model: torch.nn.Module, values: torch.Tensor, measures: torch.Tensor, bfloat16: bool = False
) -> float:
    contrastive_loss = NTXentLoss()
    l1_loss = torch.nn.L1Loss()
    optimizer = torch.optim.Adam(model.train().parameters(), 1e-4, fused=values.is_cuda)
    batches = list(zip(values.split(BATCH_SIZE), measures.split(BATCH_SIZE), strict=True))

    def run_steps() -> None:
        for windows, targets in batches[:TIMED_STEPS]:
            with torch.autocast(values.device.type, torch.bfloat16, enabled=bfloat16):
                embeddings, ipa, sqi, _ = model(windows)
            svri_bins = (4 * targets[:, 0]).floor()
            regression_loss = l1_loss(ipa, targets[:, 1:2]) + l1_loss(sqi, targets[:, 2:])
            loss = 0.6 * contrastive_loss(embeddings.float(), svri_bins) + 0.4 * regression_loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()  # Waits for the device.

    return TIMED_STEPS * BATCH_SIZE / time_fastest_call(run_steps, 10 if values.is_cuda else 3)


def time_targets(checkout: str, directory: Path) -> float:
    ppg = import_peer_module(checkout, "preprocessing/ppg")
    morphology = import_peer_module(checkout, "morphology")
    recordings = np.load(directory / "raw.npy")[:24].astype(float)
    window_samples = WINDOW_SECONDS * RAW_SAMPLE_RATE_HZ

    def compute_targets() -> None:
        for recording in recordings:
            filtered = ppg.preprocess_one_ppg_signal(recording, RAW_SAMPLE_RATE_HZ)[0]
            for window in filtered.reshape(-1, window_samples):
                morphology.extract_svri(window)
                morphology.skewness_sqi(window.reshape(2, -1), axis=1).mean()
                morphology.compute_ipa((window - window.mean()) / window.std(), RAW_SAMPLE_RATE_HZ)

    return recordings.size / window_samples / time_fastest_call(compute_targets)


def main(checkout: str, directory_name: str) -> None:
    directory = Path(directory_name)
    device = os.environ["JAX_PLATFORMS"]
    model = build_model(checkout).to(device)
    windows = np.load(directory / "windows.npz")
    values = torch.tensor(windows["values"], device=device)
    measures = torch.tensor(windows["measures"], device=device)
    if device == "cuda":
        torch.backends.cudnn.benchmark = True
        rates = {
            "float32": time_training(model, values, measures),
            "bfloat16": time_training(model, values, measures, bfloat16=True),
        }
        result = rates | {"steps": max(rates.values())}
        compiled_model = torch.compile(model, mode="reduce-overhead")
        result["compiled_bfloat16"] = time_training(compiled_model, values, measures, bfloat16=True)
    else:
        torch.set_num_threads(os.process_cpu_count())
        result = {
            "embed": time_embedding(model, values, directory),
            "steps": time_training(model, values, measures),
            "targets": time_targets(checkout, directory),
        }
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
