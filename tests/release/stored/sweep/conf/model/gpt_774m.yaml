# The shape of GPT-2 large.
_target_: isotrain.models.gpt.GPT
layers: 36
heads: 20
width: 1280            # features per token; a multiple of 2 * heads
dropout: 0.0           # on attention weights and on each block's two outputs
tie_embeddings: true   # share one matrix between the embedding and the head
min_vocab_size: 50304  # pad the embeddings to this many rows if the data has fewer tokens
