"""Four objectives on PPG, with the patch transformer at three sizes and equal FLOPs."""


def get_config() -> dict:
    return {
        "recipe": "patch-ppg",
        "set": {
            "train.flops": 1e12,
            "train.warmup": 50,
            "train.eval_every": 100_000,
            "train.save_every": 100_000,
            "data.holdout": -1,
            "objectives.contrastive.hide_patches": 0.2,
        },
        "grid": {
            "objective": ["morphology", "contrastive", "masked", "jepa"],
            "model.size": ["4xs", "3xs", "xxs"],
        },
    }
