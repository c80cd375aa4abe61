"""Models. `Supervised` is the wrapper for your own networks; the other modules are examples."""

from isotrain.models.supervised import Supervised

__all__ = ["Supervised"]
