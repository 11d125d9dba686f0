"""The paged KV store, its codecs and their calibration. Tensors in, tensors out."""
