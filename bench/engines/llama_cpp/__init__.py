"""llama.cpp as a peer: its files, the optional `llama-cpp-python`, and any `llama-bench`."""
