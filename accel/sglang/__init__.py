"""The plugin for stock SGLang. docs/serving.md says how it fits together."""

# The hooks patch private names, so any other release is checked first: see `releases/`.
TESTED_VERSION = "1.0.1"
# The name of our entry points, of the attention backend and of the speculative algorithm.
NAME = "accel"
# The attention backend that runs SGLang's DFLASH algorithm on the CPU platform.
BLOCKS_BACKEND = "accel_blocks"
# `accel serve` sets this to enable the plugin for a bundle; a flag would override its settings.
ASKED = "ACCEL_SERVE"
# The user sets this to start an untested release without the self-check.
SKIP_SELF_CHECK = "ACCEL_SKIP_SELF_CHECK"
