"""ZeRO for any model and any optimizer. It needs only torch, so it can be lifted into any loop."""

from .blocks import find_blocks
from .errors import ZeroError
from .initial import initial_values
from .inner import is_elementwise
from .optimizer import ZeroOptimizer
from .plan import ChunkPlan
from .search import search_chunks
from .shard import Shard
from .sizes import format_size, parse_size

__all__ = [
    "ChunkPlan",
    "Shard",
    "ZeroError",
    "ZeroOptimizer",
    "find_blocks",
    "format_size",
    "initial_values",
    "is_elementwise",
    "parse_size",
    "search_chunks",
]
