"""Plans that cut a model into stages, which work on different requests at once."""
