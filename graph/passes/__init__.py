"""Passes over a `Model`: infer, fold, rewrite and extract. None changes the model that it is given."""
