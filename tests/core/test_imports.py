"""Calling the constructor that a config section names."""

from wfm_jax.core.imports import instantiate


def test_constructor_may_have_annotations_that_are_undefined_at_runtime(tmp_path):
    (tmp_path / "custom.py").write_text("def build(width: NotImported): return 2 * width")
    assert instantiate({"constructor": f"{tmp_path}/custom.py:build", "width": 4}) == 8
