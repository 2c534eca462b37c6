"""Readers for the account exports of consumer wearables: Apple Health and Fitbit."""
