"""A consumer in a process of its own: attaches, and prints each tensor's hash when asked."""

import hashlib
import json
import sys
from pathlib import Path

from tests.support.children import Consumer


def hashes(consumer):
    return {name: hashlib.sha256(data).hexdigest() for name, data in consumer.read().items()}


if __name__ == "__main__":
    print("attaching", flush=True)
    with Consumer(Path(sys.argv[1])) as consumer:
        print("attached", flush=True)
        sys.stdin.readline()
        print(json.dumps(hashes(consumer)), flush=True)
