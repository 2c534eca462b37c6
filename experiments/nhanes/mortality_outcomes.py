"""Write follow-up in years for death from each of ten causes, and from any cause.

Usage: python mortality_outcomes.py SUBJECTS.csv OUTPUT.csv
"""

import sys

import pandas as pd

# In the order of the codes of `ucod_leading`, from 1.
CAUSES = [
    "heart",
    "cancer",
    "lower respiratory",
    "accident",
    "cerebrovascular",
    "Alzheimer's",
    "diabetes",
    "influenza or pneumonia",
    "kidney",
    "other",
]

subjects_path, output_path = sys.argv[1:]
subjects = pd.read_csv(subjects_path).dropna(subset=["mortstat", "permth_exm"])
events = {name: subjects["ucod_leading"] == code for code, name in enumerate(CAUSES, 1)}
events["death"] = subjects["mortstat"] == 1
follow_up = pd.DataFrame({"subject": subjects["SEQN"], "time": subjects["permth_exm"] / 12})
tables = [
    follow_up.assign(outcome=name, event=has_event.astype(int))
    for name, has_event in events.items()
]
pd.concat(tables).to_csv(output_path, index=False)
