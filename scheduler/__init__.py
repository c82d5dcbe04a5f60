"""Runs plans: order, transfers, buffer lifetimes, overlap and failover."""
