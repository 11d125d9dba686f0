"""Set Block Decoding (arXiv 2509.04185): the model fills in a block of masks, in any order.

The paper fine-tunes the whole model. Here a LoRA acts on a block's rows from its first mask on, so
every causal row is the user's own model. A row predicts the token after it, as that model does, so
the block's first token is exact and the LoRA has far less to learn.
"""
