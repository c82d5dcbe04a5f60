"""Model in, trusted plan out: profile, partition, verify, race, cache."""
