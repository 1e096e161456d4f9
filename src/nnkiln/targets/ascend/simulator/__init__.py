"""Runs tile programs: their values, and an estimate of their time."""
