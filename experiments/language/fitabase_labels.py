"""Attach sleep logs to a dataset as events, and label each day as weekend or not.

Usage: python fitabase_labels.py DATASET FITABASE_DIRECTORY
"""

import sys

import pandas as pd

import wfm_jax

dataset, fitabase_directory = sys.argv[1:]
minutes = pd.read_csv(f"{fitabase_directory}/minuteSleep_merged.csv")
minutes["time"] = pd.to_datetime(minutes["date"], format="%m/%d/%Y %I:%M:%S %p")
logs = minutes.groupby(["Id", "logId"])["time"].agg(start="min", end="max").reset_index(0)
wfm_jax.label(dataset, logs.rename(columns={"Id": "subject"}).assign(activity="sleep"))

subject_ids = pd.read_csv(f"{fitabase_directory}/dailySteps_merged.csv")["Id"].unique()
days = pd.MultiIndex.from_product([subject_ids, pd.date_range("2016-04-12", "2016-05-13")])
days = days.to_frame(index=False, name=["subject", "start"])
# A numeric label is not an event, so it appears in no caption.
weekend = (days["start"].dt.day_of_week >= 5).astype(int)
wfm_jax.label(dataset, days.assign(end=days["start"] + pd.Timedelta(days=1), weekend=weekend))
