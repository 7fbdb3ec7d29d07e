"""Text in columns, as kubectl prints it: no frames, and nothing cut or wrapped."""

from collections.abc import Sequence


def columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 10 << 30 else f"{count / 2**20:,.0f} MiB"
