"""The peer's side of accelerest.py: the authors' model and loss, from the user's checkout.

The settings are those of their pretrain_bwm.yaml. Its Python needs torch.
"""

import json
import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from accelerest import (
    BATCH_SIZE,
    DEPTH,
    HEAD_COUNT,
    INPUT_NAMES,
    PATCH_LENGTH,
    REPEAT_COUNT,
    measure_min_seconds,
)


def benchmark_peer(directory: Path) -> dict[str, float]:
    """Return the peer's rows per second and losses. Save its weights and outputs in `directory`."""
    from src.loss.bwm_loss import BWMLoss
    from src.models.roformer import RoFormerMaskedAutoEncoder

    torch.manual_seed(0)
    model = RoFormerMaskedAutoEncoder(PATCH_LENGTH, 3, 256, HEAD_COUNT, 2, DEPTH, 256)
    # Scale the outputs up to the targets, or the loss would hardly depend on them.
    model.reconstruction_head.linear.weight.data *= 3000
    criterion = BWMLoss(PATCH_LENGTH, 30, reference_band=(0, 0), amplification=1e6)
    inputs = {name: torch.tensor(x) for name, x in np.load(directory / "inputs.npz").items()}
    weights = {name: x.numpy() for name, x in model.state_dict().items()}
    np.savez(directory / "weights.npz", **weights)
    result = {"parameters": sum(x.numel() for x in model.parameters())}

    all_rows = torch.cat([inputs[name] for name in INPUT_NAMES])

    def encode_batch(x: torch.Tensor) -> torch.Tensor:
        return model.norm(model.encoder(model.patch_embedding(x), use_sdpa=True))

    def embed_all_rows(batch_size: int) -> np.ndarray:
        with torch.inference_mode():
            return torch.cat([encode_batch(x) for x in all_rows.split(batch_size)]).numpy()

    np.save(directory / "outputs.npy", embed_all_rows(BATCH_SIZE))
    batch_sizes = (BATCH_SIZE, 2, 2 * BATCH_SIZE, BATCH_SIZE)
    seconds = measure_min_seconds(partial(embed_all_rows, size) for size in batch_sizes)
    result["embed"] = len(all_rows) / seconds

    def apply_fixed_mask(x: torch.Tensor, **_: object) -> tuple[torch.Tensor, torch.Tensor]:
        return model.mask_token.where(inputs["masked"][..., None], x), inputs["masked"]

    model.apply_mask_token = apply_fixed_mask
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)

    def run_train_step(values: torch.Tensor) -> float:
        optimizer.zero_grad()
        output, mask = model(values, use_sdpa=True)
        loss, _ = criterion(output, values, mask)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    for name in INPUT_NAMES:
        run_step = partial(run_train_step, inputs[name])
        result[f"loss_{name}"] = run_step()
        result[f"train_{name}"] = BATCH_SIZE / measure_min_seconds([run_step] * REPEAT_COUNT)
    return result


if __name__ == "__main__":
    checkout, directory = sys.argv[1:]
    sys.path.insert(0, checkout)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    print(json.dumps(benchmark_peer(Path(directory))))
