"""A device's refusal of one request, as opposed to one model."""

from trivium.graph.errors import UnsupportedError


class RefusedValuesError(UnsupportedError):
    """The device would answer these input values wrongly. It is healthy, and takes other requests.

    Raised by `HostExecutable.run` and by a `Launch`. The reference can answer the request, or say
    what is wrong with it.
    """
