"""Subject count against days per subject, with the model and the number of steps held fixed."""


def get_config() -> dict:
    return {
        "recipe": "lsm2",
        "set": {"model.size": "3xs", "train.steps": 1000, "train.eval_every": 100_000},
        "grid": {
            "data.people": [25, 50, 100, 200, 400, 800, 1600],
            "data.hours": [24, 48, 96],
            "seed": [0, 1],
        },
    }
