"""A new kind of batch input and an objective that reads it, in one file outside the package."""

import json
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from wfm_jax import InputError
from wfm_jax.core.hashing import compute_digest
from wfm_jax.models.transformer import readout
from wfm_jax.objectives.base import Objective
from wfm_jax.objectives.features import BatchFeature

TABLE_PATH = Path("covariates.json")
"""In the working directory. Maps each subject's id to a list of `COVARIATE_COUNT` numbers."""
COVARIATE_COUNT = 2


def read_covariate_table():
    return json.loads(TABLE_PATH.read_text())


class CovariateFeature(BatchFeature):
    """The covariates of each row's subject, and the index of the row's segment."""

    name = "covariates"

    def get_row_shape(self, objective):
        return {
            "values": jax.ShapeDtypeStruct((COVARIATE_COUNT,), np.float32),
            "segment_index": jax.ShapeDtypeStruct((), np.int32),
        }

    def make_reader(self, objective, source):
        dataset = source.signal.dataset
        table = read_covariate_table()

        def read_covariates(indices):
            subject_indices = dataset.get_subject_indices(indices.segment_indices)
            subject_ids = dataset.subjects["subject"].iloc[subject_indices]
            return {
                "values": np.array([table[subject_id] for subject_id in subject_ids], np.float32),
                "segment_index": indices.segment_indices.astype(np.int32),
            }

        return read_covariates

    def validate(self, objective, source):
        table = read_covariate_table()
        for subject_id in source.signal.dataset.subjects["subject"]:
            if subject_id not in table:
                raise InputError(f"{TABLE_PATH} has no covariates for the subject {subject_id}.")

    def compute_digest(self, source):
        return compute_digest(read_covariate_table())


class CovariateRegression(Objective):
    """Predicts the covariates from the embedding. It also returns its inputs, for tests."""

    extra_features = (CovariateFeature(),)

    @nn.compact
    def __call__(self, batch, teacher):
        feature = batch.features["covariates"]
        pooled = self.encoder(batch, batch.tokens["visible"]).pooled
        prediction = readout(COVARIATE_COUNT, "head")(pooled)
        error = jnp.square(prediction - feature["values"]).sum(-1)
        return {
            "error": error,
            "scored": jnp.full_like(error, COVARIATE_COUNT),
            "prediction": prediction,
            "covariates": feature["values"],
            "segment_index": feature["segment_index"],
            "observed_count": batch.observed.sum((2, 3)),
        }
