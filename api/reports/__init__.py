"""Explains a plan: as plain data, as text, as a web page and as a trace."""
