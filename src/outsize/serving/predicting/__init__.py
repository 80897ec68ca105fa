"""Predicting inside a memory limit."""
