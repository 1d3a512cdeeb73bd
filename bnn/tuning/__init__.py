"""Measuring every way to run a network, and finding the fastest."""
