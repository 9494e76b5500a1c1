"""Reads a file on the Hugging Face hub at one commit, with one request for each range.

The hub's own file system calls the API in each process that opens a file, and answers a rate limit
by sleeping for up to 25 minutes, which outlasts the time-out of the other ranks' collectives.
"""

from dataclasses import replace

from cachetools.func import ttl_cache


def at_a_commit(url: str) -> str:
    """Return the `hf://` URL with the commit that its branch or tag stands for."""
    from huggingface_hub import parse_hf_uri

    uri = parse_hf_uri(url)
    return replace(uri, revision=_commit(uri.type, uri.id, uri.revision)).to_uri()


@ttl_cache(ttl=60)
def _commit(kind: str, repository: str, revision: str | None) -> str:
    from huggingface_hub import resolve_revision

    return resolve_revision(repository, repo_type=kind, revision=revision).resolved


def read_range(url: str, start: int, stop: int) -> bytes:
    import huggingface_hub as hub

    uri = hub.parse_hf_uri(url)
    response = hub.get_session().get(
        hub.hf_hub_url(uri.id, uri.path_in_repo, repo_type=uri.type, revision=uri.revision),
        headers=hub.utils.build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"},
        timeout=hub.constants.HF_HUB_DOWNLOAD_TIMEOUT,
    )
    hub.hf_raise_for_status(response)
    return response.content
