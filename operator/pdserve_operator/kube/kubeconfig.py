"""Kubeconfig files, read as kubectl reads them."""

import yaml
from kubernetes.config import ConfigException
from kubernetes.config.kube_config import (
    KUBE_CONFIG_DEFAULT_LOCATION,
    KubeConfigLoader,
    KubeConfigMerger,
)


def loader(paths: str | None, context: str | None) -> KubeConfigLoader:
    merged = _merge(paths)
    return KubeConfigLoader(merged.config, context or _current(merged), config_base_path=None)


def require_one_current_context() -> None:
    """kopf's login cannot be given a context, so it might pick another than kubectl would."""
    merged = _merge(None)
    if (current := _current(merged)) and current != merged.config["current-context"]:
        raise ConfigException("the files in KUBECONFIG differ in current-context; name only one")


def _merge(paths: str | None) -> KubeConfigMerger:
    paths = paths or KUBE_CONFIG_DEFAULT_LOCATION
    try:
        merged = KubeConfigMerger(paths)
    except (AttributeError, KeyError, OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise ConfigException(f"cannot read {paths} as a kubeconfig: {error}") from error
    if merged.config is None:
        raise ConfigException("no kubeconfig was found")
    return merged


def _current(merged: KubeConfigMerger) -> str | None:
    """The first current-context, as kubectl takes it. The Python client would take the last."""
    named = (file.get("current-context") for file in merged.config_files.values())
    return next(filter(None, named), None)
