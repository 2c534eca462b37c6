"""Write each subject's hypertension label and part of the paper's split.

Usage: python bp_labels.py 'PPG-BP dataset.xlsx' OUTPUT.csv
"""

import sys
from pathlib import Path

import pandas as pd

workbook_path, output_path = sys.argv[1:]
subjects = pd.read_excel(workbook_path, header=1, engine="calamine")
is_hypertensive = (subjects["Hypertension"] != "Normal").astype(int)
labels = pd.DataFrame({"subject": subjects["subject_ID"], "hypertensive": is_hypertensive})
split = pd.read_csv(Path(__file__).with_name("ppg_bp_split.csv"))
labels.merge(split[["subject", "part"]]).to_csv(output_path, index=False)
