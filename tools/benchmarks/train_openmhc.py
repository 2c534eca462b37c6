"""The peer's side of train.py: OpenMHC's model from the user's checkout, with dropout off.

Only its steps are timed, after a warm-up, and its batches are already on the device. On a GPU it
runs in bfloat16, with `torch.compile` and the fused AdamW.
"""

import importlib
import json
import os
import sys
import types
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import time_fastest_call


def build_model(case: dict[str, Any], device: str) -> torch.nn.Module:
    encoder = case["encoder"]
    decoder = case["decoder"]
    model = importlib.import_module("lsm2.vit1d").LSM2ViT1D(
        patch_size=case["patch"],
        in_channels=case["channels"],
        embed_dim=encoder["width"],
        depth=encoder["depth"],
        num_heads=encoder["heads"],
        decoder_embed_dim=decoder["width"],
        decoder_depth=decoder["depth"],
        decoder_num_heads=decoder["heads"],
    )
    model.to(device)
    # These are not buffers, so they would be copied to the device at every step.
    model.pos_embed = model.pos_embed.to(device)
    model.decoder_pos_embed = model.decoder_pos_embed.to(device)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


def main(checkout: str, directory: str, case_json: str) -> None:
    case = json.loads(case_json)
    device = os.environ["JAX_PLATFORMS"]
    use_gpu = device == "cuda"
    if not use_gpu:
        torch.set_num_threads(os.process_cpu_count())
    # An empty package skips the peer's `__init__`, which has many more dependencies.
    sys.modules["lsm2"] = types.ModuleType("lsm2")
    sys.modules["lsm2"].__path__ = [str(Path(checkout) / "src/openmhc/models/lsm2")]
    create_inherited_mask = importlib.import_module("lsm2.utils").create_inherited_mask

    model = build_model(case, device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, betas=(0.9, 0.95), fused=use_gpu)
    forward = torch.compile(model, disable=not use_gpu)
    batches = torch.from_numpy(np.load(Path(directory) / "batches.npy")).to(device)

    def train_on(batches: torch.Tensor) -> None:
        for days in batches:
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=use_gpu):
                loss = forward(days.nan_to_num(), create_inherited_mask(days, case["patch"]))[0]
            loss.backward()
            optimizer.step()
        loss.item()  # Waits for the device.

    train_on(batches[:1])
    seconds = time_fastest_call(lambda: train_on(batches[1:]), 2 if use_gpu else 1)
    print(json.dumps({"steps": case["batch"] * (len(batches) - 1) / seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
