"""Steps in CUDA graphs. `runner.py` decides for the model, and `step.py` is one of its graphs."""
