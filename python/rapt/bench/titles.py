"""A row's work in a few words."""

from rapt.bench.formats import RECORDS
from rapt.bench.rows import MASKS, Row

DEFAULT_ROW = Row("", [], [])


def span(lens: list[int]) -> str:
    return str(lens[0]) if min(lens) == max(lens) else f"{min(lens)}-{max(lens)}"


def lengths_of(row: Row) -> str:
    keys = f"{row.batch} x {span(row.kv_lens)}" if row.batch > 1 else span(row.kv_lens)
    if row.q_lens == row.kv_lens:
        return f"prefill {keys}"
    if max(row.q_lens) == 1:
        return f"decode {keys}"
    return f"{span(row.q_lens)} queries over {keys}"


def title_of(row: Row) -> str:
    """The lengths, and whatever else differs from the default row."""
    words = [lengths_of(row)]
    if (row.heads, row.kv_heads) != (DEFAULT_ROW.heads, DEFAULT_ROW.kv_heads):
        words.append(f"{row.heads}/{row.kv_heads} heads")
    if (row.dim, row.v_dim) != (DEFAULT_ROW.dim, DEFAULT_ROW.v_dim):
        words.append(f"D={row.dim}" if row.dim == row.v_dim else f"D={row.dim}/{row.v_dim}")
    if row.dtype != DEFAULT_ROW.dtype:
        words.append(row.dtype_name)
    if row.formats.kv == RECORDS:
        words.append("FP8 records")
    elif row.formats.kv:
        words.append(row.formats.kv.upper() + ("" if row.formats.q else " cache"))
    if row.page_size or row.packed:
        words.append(f"pages of {row.page_size}" if row.page_size else "packed")
    if row.shared_prefix:
        words.append(f"{row.shared_prefix} shared")
    if row.options.get("batch_invariant"):
        words.append("invariant")
    if row.windowed:
        words.append(f"window of {row.window[0]}")
    if row.listed:
        words.append(f"lists of {row.listed} {'keys' if row.index_block[1] == 1 else 'blocks'}")
    elif row.mask_as_ranges:
        words.append("documents as ranges")
    elif row.mask or not row.causal:
        words.append(MASKS[row.mask] if row.mask else "no mask")
    if row.after_matmul:
        words.append("after a matmul")
    if row.host_time:
        words.append("host time")
    return ", ".join(words)
