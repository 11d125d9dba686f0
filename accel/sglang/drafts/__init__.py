"""The parts of our speculative algorithm, which `accel.sglang.worker` puts together."""
