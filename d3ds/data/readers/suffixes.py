"""The file extensions that suggest a format. A file's content overrides them."""

from d3ds.data.remote.url import DataPath

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
CSV_SUFFIXES = (".csv", ".tsv")
RECORD_SUFFIXES = (".jsonl", ".json", ".ndjson", ".jsonlines", ".parquet", ".arrow", *CSV_SUFFIXES)


def suffix_of(path: DataPath) -> str:
    """Return the extension under any compression: `.jsonl` for `a.JSONL.gz`."""
    bare = path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path
    return bare.suffix.lower()
