"""News of an object arrives by watch, by list and in answers to writes, in any order."""

from pdserve_operator.controller.store import Store
from pdserve_operator.objects import Key, version_of

KEY = Key("team", "chat")


def service(version, name="a", deployment="chat"):
    labels = {"pdserve.dev/deployment": deployment}
    metadata = {"name": name, "namespace": "team", "resourceVersion": str(version)}
    return {"kind": "Service", "metadata": metadata | {"labels": labels}}


def versions(store, key=KEY):
    return sorted(map(version_of, store.of(key, "Service")))


def test_an_older_version_never_replaces_a_newer():
    store = Store()
    store.put(service(5))
    store.put(service(4))
    store.replace("Service", [service(3)], 3)
    assert versions(store) == [5]


def test_late_news_brings_back_nothing_and_removes_no_successor():
    store = Store()
    store.remove(service(6), 6)
    store.replace("Service", [service(5)], 5)
    assert versions(store) == []
    store.put(service(7))
    store.remove(service(6), 6)
    assert versions(store) == [7]


def test_a_list_removes_only_what_it_could_have_held():
    store = Store()
    for obj in (service(1, "gone"), service(9, "new"), service(2, deployment="other")):
        store.put(obj)
    store.replace("Service", [], 5, only=KEY)
    assert (versions(store), versions(store, Key("team", "other"))) == ([9], [2])
    store.replace("Service", [], 5)
    store.put(service(1, "gone"))
    assert (versions(store), versions(store, Key("team", "other"))) == ([9], [])
