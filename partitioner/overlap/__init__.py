"""Plans in which independent branches run on different hardware at once."""
