import os
from pathlib import Path

import jsonschema
import pytest
import yaml

from wfm_jax.cli.main import main

TPU_FLAGS = ["--chip", "v5e", "--chips", "16", "--topology", "4x4", "--slices", "2"]
GPU_FLAGS = ["--chip", "h100", "--chips", "32"]


def generate_jobset(capsys, flags):
    assert main(["jobset", "--image", "mine", *flags, "--", "pretrain", "$(HOME); x"]) == 0
    return yaml.safe_load(capsys.readouterr().out)


def forbid_unknown_fields(schema):
    """Return `schema` as strict as the API server, which rejects fields that it does not list."""
    if not isinstance(schema, dict):
        return schema
    schema = {key: forbid_unknown_fields(value) for key, value in schema.items()}
    if schema.get("type") == "object" and "properties" in schema:
        schema.setdefault("additionalProperties", False)
    return schema


@pytest.mark.parametrize(
    ("flags", "expected_last_argument"), [(TPU_FLAGS, "--cluster"), (GPU_FLAGS, "$(PROCESS)")]
)
def test_jobset_runs_the_literal_command_on_each_host(capsys, flags, expected_last_argument):
    job_spec = generate_jobset(capsys, flags)["spec"]["replicatedJobs"][0]["template"]["spec"]
    arguments = job_spec["template"]["spec"]["containers"][0]["args"]
    assert job_spec["parallelism"] == 4
    assert arguments[:2] == ["pretrain", "$$(HOME); x"]
    assert arguments[-1] == expected_last_argument


@pytest.mark.skipif(
    "WFM_JOBSET_CRD" not in os.environ, reason="requires JobSet's custom resource definition"
)
@pytest.mark.parametrize("flags", [TPU_FLAGS, GPU_FLAGS])
def test_jobset_matches_the_published_schema(capsys, flags):
    definition = yaml.safe_load(Path(os.environ["WFM_JOBSET_CRD"]).read_text())
    (version,) = (entry for entry in definition["spec"]["versions"] if entry["name"] == "v1alpha2")
    schema = forbid_unknown_fields(version["schema"]["openAPIV3Schema"])
    jsonschema.validate(generate_jobset(capsys, flags), schema)
