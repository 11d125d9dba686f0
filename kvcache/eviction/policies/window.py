"""StreamingLLM (arXiv 2309.17453): keeps the sinks and the latest tokens."""

from kvcache.eviction.policy import Policy


class Window(Policy):
    decay = 1.0
