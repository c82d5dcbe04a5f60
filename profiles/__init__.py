"""Measures, estimates and stores costs."""
