# The shape of Pythia 2.8B.
_target_: isotrain.models.gpt.GPT
layers: 32
heads: 32
width: 2560            # features per token; a multiple of 2 * heads
dropout: 0.0           # on attention weights and on each block's two outputs
tie_embeddings: false  # share one matrix between the embedding and the head
min_vocab_size: 50304  # pad the embeddings to this many rows if the data has fewer tokens
