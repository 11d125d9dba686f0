"""accel, transformers and llama.cpp behind the same interfaces."""
