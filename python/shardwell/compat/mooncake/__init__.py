"""Mooncake Store's Python API. `shardwell run` offers these modules under the name `mooncake`."""
