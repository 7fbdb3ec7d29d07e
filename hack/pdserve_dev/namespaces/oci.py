"""An OCI image layout, from which only the layers that the node lacks are sent to it."""

import hashlib
import io
import json
import tarfile
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

_NAME_ANNOTATION = "org.opencontainers.image.ref.name"
_LAYER_TYPE = "application/vnd.oci.image.layer.v1.tar"


def write_archive(layout: Path, tag: str, archive: Path, *, without: Set[str]) -> None:
    """Archive one image, leaving out the layers whose digests are in `without`.

    containerd accepts such an archive, and takes the rest from its own store.
    """
    entry = _named_entries(layout)[tag]
    metadata, layers = _digests(layout, entry)
    annotations = {_NAME_ANNOTATION: tag, "io.containerd.image.name": tag}
    index = {"schemaVersion": 2, "manifests": [entry | {"annotations": annotations}]}
    content = json.dumps(index).encode()
    with tarfile.open(archive, "w") as tar:
        header = tarfile.TarInfo("index.json")
        header.size = len(content)
        tar.addfile(header, io.BytesIO(content))
        for name in ("oci-layout", *map(blob_name, sorted(metadata | (layers - without)))):
            tar.add(layout / name, name)


def add_layer(layout: Path, base: str, tag: str, layer: Path, settings: Mapping[str, Any]) -> None:
    """Make the image `tag` from `base`, the tar file `layer`, which is moved, and run settings."""
    entries = _named_entries(layout)
    manifest = _manifest(layout, entries[base])
    config = json.loads((layout / blob_name(manifest["config"]["digest"])).read_text())

    def store(file: Path) -> dict[str, Any]:
        with file.open("rb") as content:
            digest = f"sha256:{hashlib.file_digest(content, 'sha256').hexdigest()}"
        return {"digest": digest, "size": file.rename(layout / blob_name(digest)).stat().st_size}

    def store_json(document: object) -> dict[str, Any]:
        (file := layout / "draft.json").write_text(json.dumps(document))
        return store(file)

    added = store(layer)
    config["rootfs"]["diff_ids"].append(added["digest"])
    config["config"] = dict(settings)
    config.pop("history", None)  # it must name every layer or none
    manifest["layers"].append({"mediaType": _LAYER_TYPE, **added})
    manifest["config"] |= store_json(config)
    entries[tag] = entries[base] | store_json(manifest) | {"annotations": {_NAME_ANNOTATION: tag}}
    _write_index(layout, list(entries.values()))


def image_id(layout: Path, tag: str) -> str:
    """The digest of the image's config, which is what Docker and containerd call its id."""
    return str(_manifest(layout, _named_entries(layout)[tag])["config"]["digest"])


def remove_unused_blobs(layout: Path) -> None:
    """Forget the images that have lost their tag to a newer build."""
    entries = list(_named_entries(layout).values())
    _write_index(layout, entries)
    used = {layout / blob_name(d) for entry in entries for d in set.union(*_digests(layout, entry))}
    for blob in set(layout.glob("blobs/*/*")) - used:
        blob.unlink()


def _write_index(layout: Path, entries: list[dict[str, Any]]) -> None:
    (layout / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": entries}))


def _named_entries(layout: Path) -> dict[str, dict[str, Any]]:
    entries = json.loads((layout / "index.json").read_text())["manifests"]
    return {name: e for e in entries if (name := e.get("annotations", {}).get(_NAME_ANNOTATION))}


def _manifest(layout: Path, entry: dict[str, Any]) -> Any:
    return json.loads((layout / blob_name(entry["digest"])).read_text())


def _digests(layout: Path, entry: dict[str, Any]) -> tuple[set[str], set[str]]:
    """The digests of an image's manifest and config, and the digests of its layers."""
    manifest = _manifest(layout, entry)
    layers = {layer["digest"] for layer in manifest["layers"]}
    return {entry["digest"], manifest["config"]["digest"]}, layers


def blob_name(digest: str) -> str:
    return "blobs/" + digest.replace(":", "/")
