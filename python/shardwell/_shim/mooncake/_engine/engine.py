from shardwell.compat.mooncake.engine import *  # noqa: F403
