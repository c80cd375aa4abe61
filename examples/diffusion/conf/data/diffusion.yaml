_target_: diffusion.NoisySpiral
size: 20000
