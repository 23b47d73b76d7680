"""Records, and writers for each format that a corpus may have."""

import csv
import gzip
import json

import pyarrow
import pyarrow.parquet

import tiny

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
SUFFIXES = [".jsonl", ".json", ".json.gz", ".csv", ".tsv", ".parquet", ".arrow", ".feather"]


def write_chat_model(path):
    tiny.write_model_folder(path)
    (path / "chat_template.jinja").write_text(TEMPLATE)
    return path


def turns(*contents, roles=("user", "assistant"), keys=("role", "content")):
    return [dict(zip(keys, (roles[i % 2], content), strict=True)) for i, content in enumerate(contents)]


def chats(count):
    return [{"messages": turns(tiny.prose(3, seed), "yes, " * (1 + seed % 3))} for seed in range(count)]


def write(path, records, **parquet_options):
    """.json is an indented array, and .json.gz is lines."""
    lines = "".join(json.dumps(record) + "\n" for record in records)
    if path.suffix == ".gz":
        path.write_bytes(gzip.compress(lines.encode()))
    elif path.suffix in (".jsonl", ".json"):
        text = lines if path.suffix == ".jsonl" else json.dumps(records, indent=1, ensure_ascii=False)
        path.write_bytes(text.encode())
    elif path.suffix in (".csv", ".tsv"):
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.DictWriter(file, records[0], delimiter="," if path.suffix == ".csv" else "\t")
            writer.writeheader()
            writer.writerows({k: json.dumps(v) if isinstance(v, list) else v for k, v in r.items()} for r in records)
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path, **parquet_options)
    else:
        table = pyarrow.Table.from_pylist(records)
        with (pyarrow.ipc.new_stream if path.suffix == ".arrow" else pyarrow.ipc.new_file)(path, table.schema) as file:
            file.write_table(table, max_chunksize=100)
    return path
