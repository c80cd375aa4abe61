_target_: codebook.VQVAE
codes: 64  # rows of the codebook
width: 8  # features of each code
decay: 0.9  # how much of the codebook an update keeps
commitment: 0.25  # pulls the encoder towards the codes
