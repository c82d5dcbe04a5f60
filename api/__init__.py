"""Run one neural network across CPU, GPU and NPU."""
