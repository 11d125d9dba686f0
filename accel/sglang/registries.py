"""Our entries in SGLang's registries. Each function imports only what its own feature needs."""

from accel.sglang import BLOCKS_BACKEND, NAME


def add_attention() -> None:
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    from accel.sglang.backend import Backend

    register_attention_backend(NAME)(Backend)


def add_blocks_attention() -> None:
    from sglang.srt.arg_groups.choices import add_draft_attention_backend_choices
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    from accel.sglang.cpu.blocks_backend import BlocksBackend

    register_attention_backend(BLOCKS_BACKEND)(BlocksBackend)
    add_draft_attention_backend_choices([BLOCKS_BACKEND])


def add_algorithm() -> None:
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    from accel.sglang.worker import Algorithm, Worker

    SpeculativeAlgorithm.register(NAME, supports_overlap=True, spec_class=Algorithm)(
        lambda server_args: Worker
    )
