import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from cluster.blobs import Blobs
from cluster.documents import DamagedDocument, Document
from cluster.errors import DamagedBlob, InputError, MissingKey, StoreError
from cluster.node_cache import NodeCache
from cluster.packs import Packer
from cluster.sizes import parse_size
from cluster.store import open_store, s3
from cluster.store.base import CHUNK_BYTES
from cluster.store.marker import MARKER_KEY, connect_store
from tests.support.servers import BUCKET


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    return open_store(request.getfixturevalue("s3_uri") if request.param == "s3" else str(tmp_path / "store"))


def test_reads_ranges_and_reports_absence(store):
    store.write("a/b", [b"0123", b"456789"])
    assert [store.read("a/b"), store.read("a/b", 2, 3), store.read("a/b", 8, 5)] == [
        b"0123456789",
        b"234",
        b"89",
    ]
    assert store.read("a/b", 20, 5) == store.read("a/b", 3, 0) == b""
    assert store.stat("a/b").size == 10
    store.delete("a/b")
    assert store.stat("a/b") is None
    with pytest.raises(MissingKey):
        store.read("a/b")


def test_a_value_of_several_parts_comes_back_whole(store):
    data = random.Random(0).randbytes(2 * CHUNK_BYTES + 12345)
    store.write("large", (data[start : start + 3_000_001] for start in range(0, len(data), 3_000_001)))
    assert b"".join(store.stream("large", len(data))) == data


def test_parts_are_equal_and_as_large_as_the_limit_on_their_number_demands(s3_uri, tmp_path, monkeypatch):
    least = 5 * 2**20
    monkeypatch.setattr(s3, "CHUNK_BYTES", least)
    monkeypatch.setattr(s3, "_MAX_PARTS", 3)
    store, parts = open_store(s3_uri), {}
    store._client.meta.events.register(
        "provide-client-params.s3.UploadPart",
        lambda params, **_: parts.update({params["PartNumber"]: len(params["Body"])}),
    )
    data = random.Random(0).randbytes(3 * least + 4)
    (tmp_path / "file").write_bytes(data)
    for write in (
        lambda: store.write("large", [data[:7], data[7:]], size=len(data)),
        lambda: store.adopt("large", tmp_path / "file"),
    ):
        parts.clear()
        write()
        assert parts == {1: least + 2, 2: least + 2, 3: least}
        assert store.read("large") == data
    with pytest.raises(StoreError, match="more than S3's 3 parts"):
        store.write("unforeseen", [data])
    assert store.stat("unforeseen") is None


def test_parts_never_grow():
    assert Counter(map(len, s3._parts([bytes(7)] * 5000, 4))) == {4: 8750}


def test_an_interrupted_write_leaves_the_old_value_and_no_debris(store):
    def chunks():
        yield bytes(3 * CHUNK_BYTES)
        raise ZeroDivisionError

    store.write("key", [b"old"])
    with pytest.raises(ZeroDivisionError):
        store.write("key", chunks())
    assert store.read("key") == b"old"
    assert store.clear_unfinished_writes(float("inf"), dry_run=True) == 0


def test_listing_pages_and_sorts(store):
    keys = ["many/a.json", "many/a/x", *(f"many/{number:04}" for number in range(1010))]
    store.each(lambda key: store.write(key, [b""], durable=False), [*keys, "many-more/b"])
    assert [entry.key for entry in store.entries("many")] == sorted(keys)
    assert store.folders("many") == ["a"]
    assert len(store.entries("many", recursive=False)) == 1011


def test_racing_conditional_writes_have_one_winner(store):
    version = None
    for round_number in range(2):
        values = [f"{round_number} {writer}".encode() for writer in range(4)]
        with ThreadPoolExecutor(4) as pool:
            won = list(pool.map(store.swap, ["latest"] * 4, values, [version] * 4))
        data, version = store.read_versioned("latest")
        assert won == [value == data for value in values]
        assert sum(won) == 1


@pytest.mark.parametrize("key", ["../out", "/etc/passwd", "a//b", "a/./b", "a\\b", "a\nb", ""])
def test_keys_cannot_leave_the_store(store, key):
    with pytest.raises(InputError, match="not a safe file name"):
        store.write(key, [b""])


def test_a_damaged_blob_is_refused_and_removed(store):
    blobs = Blobs(store, node_cache=False)
    for read in (blobs.get, lambda blob: list(blobs.stream(blob))):
        blob = blobs.put(b"weights")
        store.write(blob.key, [b"weighty"])
        with pytest.raises(DamagedBlob):
            read(blob)
        assert not blobs.has(blob)


def packed(blobs, *pieces):
    with Packer(blobs) as packer:
        assert [packer.add(piece) for piece in pieces] == list(range(len(pieces)))
        return packer.finish()


def test_pieces_fill_packs_and_are_read_with_a_request_for_each_pack(s3_uri, tmp_path, monkeypatch):
    monkeypatch.setattr("cluster.packs.PACK_BYTES", 1000)
    rng, store = random.Random(0), open_store(s3_uri)
    pieces = [rng.randbytes(rng.randrange(1, 200)) for _ in range(100)] + [bytes(3000)]
    spans = packed(Blobs(store, node_cache=False), *pieces)
    packs = {span.pack for span in spans}
    assert {(e.key, e.size) for e in store.entries("blobs")} == {(pack.key, pack.size) for pack in packs}
    assert len(packs) < 15

    monkeypatch.setenv("QUANTFLEET_CACHE", str(tmp_path))
    reads, read = [], store.read
    monkeypatch.setattr(store, "read", lambda *arguments: reads.append(arguments) or read(*arguments))
    assert [Blobs(store).get(span) for span in spans] == pieces
    assert len(reads) == len(packs)

    monkeypatch.setenv("QUANTFLEET_CACHE", str(tmp_path / "too small"))
    monkeypatch.setenv("QUANTFLEET_CACHE_SIZE", "10")
    reads.clear()
    assert [Blobs(store).get(span) for span in spans] == pieces
    assert sum(length for *_, length in reads) == sum(map(len, pieces))


def test_a_span_is_checked_on_its_own(store):
    blobs = Blobs(store, node_cache=False)
    span = packed(blobs, b"header", b"tensor")[1]
    file = span.pack
    assert blobs.get(span) == b"tensor"
    store.write(file.key, [b"headertensed"])
    with pytest.raises(DamagedBlob) as caught:
        blobs.get(span)
    assert caught.value.sha256 == file.sha256


def test_the_node_cache_serves_reads_and_is_not_trusted(s3_uri, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTFLEET_CACHE", str(tmp_path))
    blobs = Blobs(open_store(s3_uri))
    blob = blobs.put(b"weights")
    (tmp_path / "blobs" / blob.sha256).write_bytes(b"rubbish")
    assert blobs.get(blob) == blobs.get(blob) == b"weights"
    blobs.store.delete(blob.key)
    assert blobs.get(blob) == b"weights"


def test_the_node_cache_is_bounded_and_evicts_only_blobs(tmp_path):
    (tmp_path / "photo.jpg").write_bytes(bytes(7))
    cache = NodeCache(tmp_path, limit=1000)
    for number in range(30):
        cache.put(f"{number:064}", 100, [bytes(100)])
    assert sum(path.stat().st_size for path in tmp_path.iterdir() if path.is_file()) == 1000 + 7


def test_newer_and_damaged_documents_are_refused(store):
    store.write(MARKER_KEY, [b'{"format_version": 2, "new": 1}'])
    with pytest.raises(InputError, match=r"format version 2.*Upgrade"):
        connect_store(store.uri, create=True)
    assert Document.from_bytes(b'{"format_version": 1, "added_later": 1}', "somewhere") == Document()
    for data in (b"", b"[]", b"{}", b"[" * 100_000):
        with pytest.raises(DamagedDocument):
            Document.from_bytes(data, "somewhere")


def test_a_wrong_bucket_or_secret_is_named(s3_client, monkeypatch):
    with pytest.raises(InputError, match="bucket no-such-bucket does not exist"):
        connect_store("s3://no-such-bucket/x", create=True)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(InputError, match="refused the credentials"):
        connect_store(f"s3://{BUCKET}/x", create=True)


def test_sizes():
    assert [parse_size(text) for text in ("12", "1.5GB", "2 MiB", "3k")] == [12, 1_500_000_000, 2**21, 3000]
    with pytest.raises(ValueError, match="not a size"):
        parse_size("-1GB")
