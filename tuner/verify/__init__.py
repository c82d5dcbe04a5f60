"""Judges whether a plan gives the right answers, and finds where a wrong one begins."""
