"""Decides which plan serves each request, and when to tune."""
