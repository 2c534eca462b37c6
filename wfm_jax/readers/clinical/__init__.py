"""Readers for clinical waveform formats: EDF, BDF and WFDB."""
