_target_: gan.GAN
noise: 8  # random numbers for each sample
width: 64
penalty: 0.02  # on the critic's slope at real samples
