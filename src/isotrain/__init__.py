"""A Hydra experiment template for PyTorch in which the layout never changes the experiment."""

from isotrain import aliases

aliases.install()
