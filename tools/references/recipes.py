"""The differences between each recipe and its paper, from the recipes' `DIFFERENCES`."""

import wfm_jax
from tools.references.markdown import format_bullet


def render_recipe_differences() -> list[str]:
    """Return the Markdown blocks of the last section of docs/recipes.md."""
    blocks = []
    for recipe in wfm_jax.list_recipes()["recipes"]:
        source = recipe["paper"].removeprefix("None: ")
        bullets = "\n".join(format_bullet(difference) for difference in recipe["differences"])
        blocks += [f"### {recipe['name']}", f"Source: {source}.", bullets]
    return blocks
