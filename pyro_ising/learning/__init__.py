"""Estimating models from data: one solver, and the estimators that stand on it."""
