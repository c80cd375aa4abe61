"""The one exception that the library raises on purpose."""


class ZeroError(RuntimeError):
    """Something cannot be sharded as asked. The message says what, and what to do."""
