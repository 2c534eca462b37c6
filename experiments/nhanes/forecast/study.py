"""Small runs on all subjects, from which to predict a run with ten times their largest compute."""


def get_config() -> dict:
    return {
        "recipe": "lsm2",
        "set": {"train.eval_every": 100_000},
        "grid": {
            "model.size": ["5xs", "4xs", "3xs", "xxs"],
            "train.steps": [500, 1000, 2000, 4000],
            "seed": [0, 1],
        },
    }
