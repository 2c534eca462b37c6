"""Write each subject's age band and gender.

Usage: python lifesnaps_people.py DAILY.csv OUTPUT.csv
"""

import sys

import pandas as pd

daily_path, output_path = sys.argv[1:]
days = pd.read_csv(daily_path, usecols=["id", "age", "gender"])
days.groupby("id").first().to_csv(output_path)
