"""Keys and bytes, in a folder or under an S3 prefix."""

from cluster.errors import InputError
from cluster.store.base import Entry, Store
from cluster.store.folder import FolderStore

__all__ = ["Entry", "Store", "is_s3", "open_file", "open_store"]


def is_s3(uri: str) -> bool:
    return uri.lower().startswith("s3://")


def open_store(uri: str) -> Store:
    """Return the store at a path or `s3://` URI, without touching it."""
    if is_s3(uri):
        from cluster.store.s3 import S3Store  # boto3 is slow to import.

        return S3Store(uri)
    if "://" in uri:
        raise InputError(f"{uri.split('://')[0]}:// is not supported. Give a folder or s3://BUCKET/PREFIX.")
    return FolderStore(uri)


def open_file(uri: str) -> tuple[Store, str]:
    """Split the path or URI of one file into the store around it and its key there."""
    folder, slash, name = uri.rpartition("/")
    return open_store(folder or slash or "."), name
