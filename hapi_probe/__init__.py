"""Check your data, record any layer's output, and find where a PaddlePaddle run went wrong."""
