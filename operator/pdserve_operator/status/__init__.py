"""From what was observed to the resources' status. No I/O."""
