"""Embedding, imputation and text generation with trained models."""
