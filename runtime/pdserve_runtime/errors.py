"""The failure that ends a pod."""

from pdserve_runtime.contract import Failure


class FatalError(Exception):
    """A cause that no retry in this container would mend. It reaches the resource's status."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(f"{reason}: {message}")
        self.failure = Failure(reason=reason, message=message)
