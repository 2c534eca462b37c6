"""Linear Cox models, and the analyses of risk scores, in NumPy.

A high score means an early event. A time of NaN excludes a subject from that outcome. A *case* is
a subject with the event. N counts subjects, E cases, K outcomes and H horizons.
"""
