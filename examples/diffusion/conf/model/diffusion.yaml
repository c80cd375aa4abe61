_target_: diffusion.Diffusion
width: 96
layers: 3
sampling_steps: 50
