import hashlib
import json
import tarfile

import pytest

from pdserve_dev.namespaces import oci

TAG = "localhost/pdserve/runtime:dev"


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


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
        return store(json.dumps({"config": store(source + b" config"), "layers": layers}).encode())

    tagged = image(b"new") | {"annotations": {"org.opencontainers.image.ref.name": TAG}}
    (root / "index.json").write_text(json.dumps({"manifests": [image(b"old"), tagged]}))
    (root / "oci-layout").write_text("{}")
    return root


def test_an_archive_omits_only_the_layers_that_the_node_has(layout, tmp_path):
    present = {digest(b"dependencies"), digest(b"new config")}
    oci.write_archive(layout, TAG, tmp_path / "image.tar", without=present)
    with tarfile.open(tmp_path / "image.tar") as archive:
        names = set(archive.getnames())
        (entry,) = json.load(archive.extractfile("index.json"))["manifests"]
    blobs = (entry["digest"], digest(b"new"), digest(b"new config"))
    assert names == {"index.json", "oci-layout", *map(oci.blob_name, blobs)}
    assert entry["annotations"]["io.containerd.image.name"] == TAG


def test_older_builds_are_removed(layout):
    oci.remove_unused_blobs(layout)
    left = {blob.read_bytes() for blob in layout.glob("blobs/*/*")}
    assert len(left) == 4
    assert {b"dependencies", b"new", b"new config"} < left
