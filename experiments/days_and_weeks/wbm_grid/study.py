"""WBM's three tokenizers by its three backbones, at one size and length."""


def get_config() -> dict:
    return {
        "recipe": "wbm",
        "set": {"model.size": "3xs", "train.steps": 800, "data.log": "none", "data.clip": 20},
        "grid": {
            "model.tokenizer": ["tst", "mtan", "tuple"],
            "model.backbone": ["transformer", "rotary", "mamba"],
        },
        "eval": ["RIDAGEYR", "Gender", "BMI"],
    }
