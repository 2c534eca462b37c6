"""The model card of an export, in Markdown."""

import re
from collections.abc import Mapping
from typing import Any

_SIMULATED_NOTICE = (
    "\n**It was trained on simulated data, and says nothing about real subjects.**\n"
)
_TEMPLATE = """\
# A wearable encoder from wfm_jax

An encoder of {parameter_count:,} parameters (size {size}), {origin}.
{simulated_notice}
```python
import wfm_jax

embeddings = wfm_jax.load("path/to/this/directory").embed(array, rate={sample_rate_hz!r})
```

## Input

`array` is [channels, samples] in physical units, with NaN for missing samples. It is preprocessed
as `export.json` specifies: resampled to {sample_rate_hz:.6g} Hz, split into {window_seconds:g} s
windows, transformed, z-scored and clipped at {clip:g}.

| channel | unit | transform | mean | SD |
|---|---|---|---|---|
{channel_rows}

## Limits

This is a research model, not a diagnostic one. Compare it with simple baselines, on your own
subjects and devices, before relying on it.

The directory contains no subject ids or recordings, so it cannot identify its training subjects.
Exclude those subjects from any test set. The training dataset's fingerprint is
{fingerprint}.
"""


def render_model_card(manifest: Mapping[str, Any]) -> str:
    """Return the `README.md` of the export whose `export.json` is `manifest`."""
    inputs = manifest["inputs"]
    training = manifest["training"]
    return _TEMPLATE.format(
        parameter_count=training["encoder_params"],
        size=_format_code_span(manifest["config"]["model"].get("size", "custom")),
        origin=_describe_origin(training),
        simulated_notice=_SIMULATED_NOTICE if training["simulated"] else "",
        sample_rate_hz=inputs["preprocessing"]["rate_hz"],
        window_seconds=inputs["preprocessing"]["seconds"],
        clip=inputs["normalisation"]["clip"],
        channel_rows="\n".join(_format_channel_rows(inputs)),
        fingerprint=_format_code_span(training["fingerprint"] or "unknown"),
    )


def _format_code_span(value: object) -> str:
    """Return a one-line code span. Its delimiter is longer than any backtick run in `value`."""
    text = " ".join(str(value).split())
    delimiter = "`" + max(re.findall("`+", text), key=len, default="")
    return f"{delimiter} {text} {delimiter}" if "`" in text else f"`{text}`"


def _format_table_cell(value: object) -> str:
    return _format_code_span(value).replace("|", r"\|")


def _format_channel_rows(inputs: Mapping[str, Any]) -> list[str]:
    statistics = inputs["normalisation"]
    rows = []
    for channel, is_log_scaled, mean, std in zip(
        inputs["channels"], statistics["log"], statistics["mean"], statistics["sd"], strict=True
    ):
        name = _format_table_cell(channel["name"])
        unit = _format_table_cell(channel["unit"]) if channel["unit"] else "not stated"
        transform = "log(1 + x)" if is_log_scaled else "none"
        rows.append(f"| {name} | {unit} | {transform} | {mean:.4g} | {std:.4g} |")
    return rows


def _describe_origin(training: Mapping[str, Any]) -> str:
    """Return a clause that lists the import, if any, and each training stage in order."""
    clauses = []
    if "imported" in training:
        source = _format_code_span(training["imported"])
        clauses.append(f"imported from {source}, whose authors' license and credit apply")
    stages = [*training.get("earlier", []), training]
    clauses += [_describe_stage(stage) for stage in stages if "people" in stage]
    return ", and then ".join(clauses)


def _describe_stage(stage: Mapping[str, Any]) -> str:
    clause = (
        f"trained with the\n{_format_code_span(stage['objective'])} objective for "
        f"{stage['step']:,} steps on {stage['people']:,} subjects"
    )
    targets = [_format_code_span(target["name"]) for target in stage.get("targets", [])]
    return f"{clause} to predict {', '.join(targets)}" if targets else clause
