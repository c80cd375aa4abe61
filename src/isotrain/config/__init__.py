"""From overrides to a checked `Config`. Imports no torch."""

from isotrain.config.schema import Config, ShardingConfig, flatten, load_config

__all__ = ["Config", "ShardingConfig", "flatten", "load_config"]
