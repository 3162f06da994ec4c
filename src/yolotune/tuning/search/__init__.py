"""Decides what to measure and what it means. There is no I/O and no clock here: time is what trials report."""
