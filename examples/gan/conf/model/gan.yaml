_target_: gan.GAN
noise: 8  # random numbers for each sample
width: 64
penalty: 0.1  # on slopes of the critic above 1
