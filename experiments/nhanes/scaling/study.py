"""Five model sizes by three nested cohorts, eight passes each."""


def get_config() -> dict:
    return {
        "recipe": "lsm2",
        "set": {"train.passes": 8},
        "grid": {
            "model.size": ["5xs", "4xs", "3xs", "xxs", "xs"],
            "data.people": [340, 1020, 3050],
        },
        "eval": ["RIDAGEYR"],
    }
