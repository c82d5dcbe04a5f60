"""Finds the execution providers, other than the CPU's, that the user's onnxruntime has."""


def find_accelerators(emulate: bool) -> tuple[()]:
    return ()
