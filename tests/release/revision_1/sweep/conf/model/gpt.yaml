# A GPT small enough for a laptop. Its vocabulary comes from the data.
_target_: isotrain.models.gpt.GPT
layers: 3              # transformer blocks
heads: 4               # attention heads in each block
width: 96              # features per token; a multiple of 2 * heads
dropout: 0.0           # on attention weights and on each block's two outputs
tie_embeddings: false  # share one matrix between the embedding and the head
min_vocab_size: 0      # pad the embeddings to this many rows if the data has fewer tokens
