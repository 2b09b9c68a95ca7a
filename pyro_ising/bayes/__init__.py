"""Pieces for Bayesian inference in Pyro."""
