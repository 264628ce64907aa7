"""Submitting, watching and cancelling array tasks through submitit."""
