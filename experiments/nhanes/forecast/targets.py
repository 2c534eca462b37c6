"""The two predicted runs. Each has ten times the largest compute that its law was fitted to."""


def get_config() -> dict:
    return {
        "recipe": "lsm2",
        "set": {"train.eval_every": 1000, "model.pool": "mean_sd"},
        "grid": [
            {"model.size": "xs", "train.steps": 6900},
            {"model.size": "xxs", "train.steps": 10_050},
        ],
    }
