"""The plugin for stock SGLang. docs/serving.md says how it fits together."""

# Hooks aim at private names, so only the release that they were tested on will do.
TESTED_VERSION = "1.0.1"
# The name of our entry points, of the attention backend and of the speculative algorithm.
NAME = "accel"
# The CPU platform's attention under SGLang's own DFLASH.
BLOCKS_BACKEND = "accel_blocks"
# `accel serve` sets this variable for a bundle on the hub, whose settings a flag would override.
ASKED = "ACCEL_SERVE"
