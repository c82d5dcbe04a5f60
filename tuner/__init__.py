"""A workload in, a trusted plan out. It knows nothing of traffic."""
