"""The values: symptoms in the outputs, gradients and weights of recorded steps."""
