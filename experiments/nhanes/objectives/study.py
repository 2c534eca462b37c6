"""Masked against contrastive against JEPA, with the same encoder and the same FLOPs."""


def get_config() -> dict:
    return {
        "recipe": "lsm2",
        "set": {"model.size": "3xs", "train.flops": 1e12},
        "grid": {"objective": ["masked", "contrastive", "jepa"], "seed": [0, 1, 2]},
        "eval": ["RIDAGEYR", "Gender", "BMI"],
    }
