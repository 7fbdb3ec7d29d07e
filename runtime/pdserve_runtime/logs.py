"""One log format for every process in a pod."""

import logging


def configure(process: str) -> None:
    logging.basicConfig(
        level=logging.INFO, format=f"%(asctime)s %(levelname)s {process}: %(message)s"
    )
    # The hub client logs each request, signed URL included.
    for noisy in ("httpx", "httpx2"):
        logging.getLogger(noisy).setLevel(logging.WARNING)
