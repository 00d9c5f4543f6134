"""The proxy is what the cost figures and the store's faults rest on."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from raykeeper.archive.stores.bucket import BucketStore
from raykeeper.errors import StoreError
from tests.testbed.store_proxy import Faults, StoreProxy


@pytest.fixture
def proxy(minio):
    with StoreProxy(minio) as proxy:
        yield proxy


@pytest.fixture
def store(minio, proxy, monkeypatch, tmp_path):
    for name, value in proxy.env.items():
        monkeypatch.setenv(name, value)
    return BucketStore(minio.url(tmp_path.name))


def test_requests_and_bytes_are_counted_by_kind(proxy, store):
    store.put("a/small", b"x" * 100)
    store.put("a/large", [b"y" * (5 << 20), b"z"])
    assert store.get("a/small", 10, 30) == b"x" * 20
    assert [entry.key for entry in store.entries("a")] == ["a/large", "a/small"]
    store.delete(["a/large", "a/small"])

    traffic = proxy.take_traffic()
    assert traffic.requests == {"PUT": 1, "multipart": 4, "GET": 1, "LIST": 1, "DELETE": 1}
    assert (traffic.uploaded["PUT"], traffic.downloaded["GET"]) == (100, 20)
    assert not proxy.take_traffic().requests


def test_a_store_that_is_down_gets_each_request_once_until_it_answers(proxy, store):
    counts = []
    for faults in (Faults(refuse=1.0), Faults(refuse=1.0), Faults(), Faults(refuse=1.0)):
        proxy.faults = faults
        with contextlib.suppress(StoreError):
            store.put("a", b"x")
        counts.append(proxy.take_traffic().requests["PUT"])
    assert counts == [5, 1, 1, 5]


@pytest.mark.long
def test_many_requests_wait_side_by_side(proxy, store):
    store.put("a", b"x")
    proxy.latency = 3
    with ThreadPoolExecutor(200) as pool:
        assert set(pool.map(store.get, ["a"] * 200)) == {b"x"}
    assert proxy.take_traffic().most_at_once >= 128


@pytest.mark.long
@pytest.mark.parametrize(("fault", "lands"), [("refuse", 0), ("reset_before", 0), ("reset_after", 1)])
def test_a_failed_put_lands_only_if_the_store_took_it(proxy, store, fault, lands):
    proxy.faults = Faults(**{fault: 1.0})
    with pytest.raises(StoreError):
        store.put("a/b", b"x")
    proxy.faults = Faults()
    assert len(store.entries("a")) == lands
