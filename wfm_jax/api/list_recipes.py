"""`wfm recipes`."""

from typing import Any

from wfm_jax.recipes import RECIPE_NAMES, import_recipe


def list_recipes() -> dict[str, Any]:
    """List the built-in recipes.

    Returns:
        `recipes`, a list with each one's `name`, its source `paper`, and its `differences` from
        that paper.
    """
    recipes = []
    for name in RECIPE_NAMES:
        module = import_recipe(name)
        recipes.append({"name": name, "paper": module.PAPER, "differences": module.DIFFERENCES})
    return {"recipes": recipes}
