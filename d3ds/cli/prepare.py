"""`d3ds prepare`."""

import json

import click


@click.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("--output", metavar="PREFIX", required=True, help="Writes PREFIX.bin and PREFIX.idx.")
@click.option("--tokenizer", metavar="NAME", required=True, help="bytes, a hub name or a folder.")
@click.option("--text-field", metavar="FIELD", help="The field to read as plain text.")
@click.option("--domain-field", metavar="FIELD", help="The field that names a record's source.")
@click.option("--skip-broken", is_flag=True, help="Skip and count records that cannot be read.")
@click.option("--config", metavar="NAME", help="Of a Hugging Face dataset: its config.")
@click.option("--split", metavar="NAME", help="Of a Hugging Face dataset.  [default: train]")
@click.option(
    "--revision", metavar="NAME", help="Of a dataset on the hub: a branch, tag or commit."
)
@click.option("--dtype", metavar="TYPE", help="Of token files with no header or index, as uint16.")
def prepare(
    inputs: tuple[str, ...],
    output: str,
    tokenizer: str,
    text_field: str | None,
    domain_field: str | None,
    skip_broken: bool,
    **source_keys: str | None,
) -> None:
    """Tokenise text or conversations into Megatron's format.

    INPUT is a file, folder or glob, on a disk or at a URL: JSON lines, JSON arrays, CSV or text
    (plain or compressed), Parquet, Arrow, or token files to merge. Or it is a Hugging Face dataset.
    PREFIX then works in data.train. Prints the counts as JSON.
    """
    from d3ds.config.data import SourceConfig
    from d3ds.config.section import local_path
    from d3ds.data.prefix import SUFFIXES, member
    from d3ds.data.readers.records import ReadOptions
    from d3ds.data.readers.sources import find_shards
    from d3ds.data.tokens import prepare as preparing
    from d3ds.data.tokens.token_file import open_token_file, warn_of_notes
    from d3ds.data.tokens.tokenizer import load_tokenizer
    from d3ds.run.outputs import check_output

    prefix = local_path(output, "--output")
    if output.endswith("/") or prefix.name in ("", ".."):
        raise click.BadParameter(f"add a name, as in {prefix / 'corpus'}", param_hint="--output")
    sources = [SourceConfig.parse({"path": path, **source_keys}) for path in inputs]
    shards = [shard for source in sources for shard in find_shards(source)]
    for suffix in SUFFIXES:
        check_output(member(prefix, suffix), (path for shard in shards for path in shard.contents))
    options = ReadOptions(text_field, domain_field, skip_broken)
    preparing.prepare(shards, prefix, load_tokenizer(tokenizer), options)
    file = open_token_file(prefix)
    warn_of_notes(inputs[0] if len(inputs) == 1 else output, [file])
    click.echo(json.dumps(file.summary()))
