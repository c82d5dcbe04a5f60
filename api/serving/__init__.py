"""Answers many clients' requests: batching, and the Open Inference Protocol over HTTP."""
