"""`trivium selftest`: checks and times every device here, on networks that need no download."""
