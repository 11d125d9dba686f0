"""Changes Llama's queries at late positions, in a way that no class or config shows."""


def register():
    from sglang.srt.models.llama import LlamaAttention

    prepare = LlamaAttention.forward_prepare_native

    def sharpened(attention, positions, hidden_states):
        queries, keys, values = prepare(attention, positions, hidden_states)
        return queries * (1 + (positions[:, None] >= 1000) / 4), keys, values

    LlamaAttention.forward_prepare_native = sharpened
