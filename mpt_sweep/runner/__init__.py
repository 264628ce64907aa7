"""Runs in, records out."""
