from shardwell.compat.mooncake.buffer_pool import *  # noqa: F403
