"""What Shardwell raises. An argument of the wrong type raises a plain `TypeError`."""


class ShardwellError(Exception):
    """The base of all the others. Raised itself when the operating system or a GPU refuses something."""


class NotFoundError(ShardwellError, KeyError):
    """Nothing is stored under the key, or there is no such version or tensor."""

    # KeyError would put quotes round the message.
    __str__ = Exception.__str__


class IncompleteError(NotFoundError):
    """The key lacks shards that the read needs, or its staged write is not committed yet."""


class InvalidArgumentError(ShardwellError, ValueError):
    """The call itself is wrong, and repeating it cannot help."""


class UnsupportedViewError(InvalidArgumentError):
    """A weight loader needs a tensor's values, or takes a part of it that is not one box."""


class AbortedError(ShardwellError):
    """A version was not published, because another rank failed, died or did not come."""


class ConflictError(ShardwellError):
    """The key holds something that a shard cannot join, or is being staged with another size; or the
    step is already published."""


class LeasedError(ShardwellError):
    """The key was looked up recently, and the removal asked to spare such keys."""


class LeaseExpiredError(ShardwellError):
    """The lease has run out, was released, or was lost with its value after an election."""


class StaleError(ShardwellError):
    """A direct transfer's region was released, or its endpoint has been replaced."""


class NoSpaceError(ShardwellError):
    """The cluster has no room, and cannot make any."""


class OverQuotaError(NoSpaceError):
    """The namespace's quota has no room, and none can be made."""


class UnavailableError(ShardwellError):
    """A master, node or peer could not be reached in time. Nothing was changed."""


class OutcomeUnknownError(ShardwellError):
    """A change was sent, but no answer came in time. It may or may not take effect."""


class IncompatibleError(ShardwellError):
    """The other side speaks another protocol."""


class AccessDeniedError(ShardwellError):
    """This process and a server do not accept each other's token or TLS settings."""


class ClosedError(ShardwellError):
    """The store was closed, or belongs to the parent of this forked process."""
