"""Writes small Parquet files whose one row is huge, to the current folder."""

import numpy
import pyarrow
import pyarrow.parquet


def chat(count, content):
    same = pyarrow.array(numpy.zeros(count, "int8"))
    columns = [pyarrow.DictionaryArray.from_arrays(same, [text]) for text in ["user", content]]
    messages = pyarrow.StructArray.from_arrays(columns, ["role", "content"])
    return {"messages": pyarrow.ListArray.from_arrays([0, count], messages)}


for name, columns in [
    ("messages", chat(20_000_000, "a")),
    ("repeated", chat(900, "a" * 4_000_000)),
    ("cell", {"text": ["a" * (300 << 20)]}),
]:
    pyarrow.parquet.write_table(pyarrow.table(columns), f"{name}.parquet", compression="zstd")
