"""Downstream evaluation of encoders: probes, fine-tuning, imputation and risk prediction."""
