from shardwell.compat.mooncake.store import *  # noqa: F403
