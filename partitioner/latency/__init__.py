"""Plans that minimise the latency of one request, with one device at work at a time."""
