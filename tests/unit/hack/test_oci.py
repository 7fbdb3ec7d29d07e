import hashlib
import json
import tarfile

import pytest

from pdserve_dev.namespaces import oci

TAG = "localhost/pdserve/runtime:dev"


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def config(source):
    layers = [digest(b"dependencies"), digest(source)]
    return json.dumps({"rootfs": {"diff_ids": layers}, "history": []}).encode()


@pytest.fixture
def layout(tmp_path):
    """An image, and the build before it, which has lost the tag."""
    root = tmp_path / "layout"
    (root / "blobs/sha256").mkdir(parents=True)

    def store(content):
        (root / oci.blob_name(digest(content))).write_bytes(content)
        return {"digest": digest(content)}

    def image(source):
        layers = [store(b"dependencies"), store(source)]
        return store(json.dumps({"config": store(config(source)), "layers": layers}).encode())

    tagged = image(b"new") | {"annotations": {"org.opencontainers.image.ref.name": TAG}}
    (root / "index.json").write_text(json.dumps({"manifests": [image(b"old"), tagged]}))
    (root / "oci-layout").write_text("{}")
    return root


def test_an_archive_omits_only_the_layers_that_the_node_has(layout, tmp_path):
    present = {digest(b"dependencies"), digest(config(b"new"))}
    oci.write_archive(layout, TAG, tmp_path / "image.tar", without=present)
    with tarfile.open(tmp_path / "image.tar") as archive:
        names = set(archive.getnames())
        (entry,) = json.load(archive.extractfile("index.json"))["manifests"]
    blobs = (entry["digest"], digest(b"new"), digest(config(b"new")))
    assert names == {"index.json", "oci-layout", *map(oci.blob_name, blobs)}
    assert entry["annotations"]["io.containerd.image.name"] == TAG


def test_older_builds_are_removed(layout):
    oci.remove_unused_blobs(layout)
    left = {blob.read_bytes() for blob in layout.glob("blobs/*/*")}
    assert len(left) == 4
    assert {b"dependencies", b"new", config(b"new")} < left


def test_a_layer_is_added_under_a_new_tag_and_the_base_is_kept(layout, tmp_path):
    (layer := tmp_path / "layer.tar").write_bytes(b"engine")
    oci.add_layer(layout, TAG, "engine:dev", layer, {"Entrypoint": ["engine"]})
    oci.remove_unused_blobs(layout)
    made = json.loads((layout / oci.blob_name(oci.image_id(layout, "engine:dev"))).read_text())
    layers = [digest(content) for content in (b"dependencies", b"new", b"engine")]
    assert made == {"rootfs": {"diff_ids": layers}, "config": {"Entrypoint": ["engine"]}}
    assert all((layout / oci.blob_name(name)).exists() for name in layers)
    assert oci.image_id(layout, TAG) == digest(config(b"new"))
