import time

_LONGEST_PAUSE = 0.2


def wait_for(condition, what, timeout=120, every=0.02):
    """Returns the first true result of `condition`.

    Pauses grow with the wait, since frequent polls take CPU from the process that is awaited.
    """
    start = time.monotonic()
    while not (result := condition()):
        if (waited := time.monotonic() - start) > timeout:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(max(every, min(waited / 20, _LONGEST_PAUSE)))
    return result
