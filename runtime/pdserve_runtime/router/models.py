"""The names that clients may ask for. A rollout that changes the served name has two."""

from pdserve_runtime.router.pods import Pod, Pods
from pdserve_runtime.server.service import unknown_model


class Models:
    def __init__(self, configured: str, pods: Pods) -> None:
        self._configured, self._pods = configured, pods

    def served(self) -> list[str]:
        return sorted({pod.served_name for pod in self._pods.serving()}) or [self._configured]

    def check(self, name: object) -> None:
        """A name whose pods are down for now is not unknown."""
        known = [pod.served_name for pod in self._pods.listed()]
        if name not in (None, "", self._configured, *known):
            raise unknown_model(name, self.served())

    def pods_for(self, name: object) -> list[Pod]:
        return [pod for pod in self._pods.serving() if name in (None, "", pod.served_name)]
