from shardwell.compat.mooncake.async_store import *  # noqa: F403
