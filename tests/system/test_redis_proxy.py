"""The GCS's way to Redis, in front of real servers with a peer's configuration. No Ray."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import redis

from raykeeper.failover.election.peer_monitor import BEAT
from raykeeper.failover.peers import Peering
from raykeeper.failover.proxy import large_values
from raykeeper.failover.proxy.large_values import CHUNK, LARGE
from raykeeper.failover.proxy.redis_proxy import RedisProxy, ReplicaQuorum
from raykeeper.failover.proxy.tcp_relay import connect, receive, send
from raykeeper.failover.redis import configs
from raykeeper.failover.redis.resp import encode
from tests.testbed.tools import require_tool
from tests.testbed.waiting import wait_until


class Servers:
    """A primary, its replicas, and the proxy on a thread."""

    def __init__(self, folder, count, stack):
        self.has_lease = True
        self.processes, self.direct = [], []
        self.pool = stack.enter_context(ThreadPoolExecutor())
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.address = listener.getsockname()
        ips = [f"127.0.9.{number + 1}" for number in range(count)]
        for ip in ips:
            self.peering = Peering(
                cluster="c", peers={i: i for i in ips}, ip=ip, port=self.address[1], key="k"
            )
            self._start(folder / ip, stack)
        self.primary = self.direct[0]
        self.primary.execute_command("ACL", "SETUSER", configs.PEER, "on")
        for replica in self.direct[1:]:
            replica.replicaof(ips[0], self.peering.redis_port)
        self.replicas = ReplicaQuorum(count, lambda: self.has_lease)
        self._serve(RedisProxy(listener, self._admits, self._log_in, self.replicas, lambda: None), stack)
        self.gcs = self.client()
        self.wait_until_all_are_in_step()

    def client(self):
        once = redis.retry.Retry(redis.backoff.NoBackoff(), 0)
        return redis.Redis(*self.address, protocol=2, socket_timeout=60, retry=once)

    def wait_until_all_are_in_step(self):
        wait_until(lambda: self.gcs.ping() and self.replicas.in_step == len(self.direct) - 1)

    def signal(self, number, *replicas):
        for place in replicas:
            self.processes[place].send_signal(number)

    def _start(self, folder, stack):
        folder.mkdir()
        peering = self.peering
        (folder / "redis.conf").write_text(configs.redis_config(peering, folder))
        argv = [require_tool("redis-server"), folder / "redis.conf"]
        self.processes.append(
            process := stack.enter_context(subprocess.Popen(argv, stdout=subprocess.DEVNULL))
        )
        stack.callback(process.kill)
        login = {"username": configs.KEEPER, "password": peering.password(configs.KEEPER)}
        self.direct.append(direct := redis.Redis(peering.ip, peering.redis_port, protocol=2, **login))

        def answers():
            with contextlib.suppress(redis.ConnectionError):
                return direct.ping()

        wait_until(answers)

    def _serve(self, proxy, stack):
        ended = threading.Event()

        async def serve():
            task = asyncio.create_task(proxy.serve())
            await asyncio.to_thread(ended.wait)
            task.cancel()

        (thread := threading.Thread(target=asyncio.run, args=(serve(),))).start()
        stack.callback(thread.join)
        stack.callback(ended.set)

    async def _admits(self, _):
        return True

    async def _log_in(self):
        far = await connect("127.0.9.1", self.peering.redis_port)
        await send(far, encode(b"AUTH", configs.GCS.encode(), self.peering.password(configs.GCS).encode()))
        await receive(far, 5)
        return far


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda count=3: Servers(tmp_path, count, stack)


def is_held(servers, future, field):
    """The primary has the write and has been asked about it three times more, and still there is no reply."""

    def waits():
        return servers.primary.info("commandstats")["cmdstat_wait"]["calls"]

    wait_until(lambda: servers.primary.hexists("h", field))
    before = waits()
    wait_until(lambda: future.done() or waits() > before + 3)
    return not future.done()


def test_replies_are_those_of_redis_itself_and_chunks_do_not_outlive_their_value(start):
    servers = start()
    forged = b"raykeeper:large-value:%b:5" % (b"0" * 32)
    sizes = (0, 1, LARGE - 1, LARGE, CHUNK, CHUNK + 1, 16 * CHUNK, 17 * CHUNK + 5)
    values = {b"%d" % size: os.urandom(size) for size in sizes} | {forged: forged, b"ends": b"\r\n$-1\r\n"}

    def session(client, key):
        pipeline = client.pipeline(transaction=False)
        for field, value in values.items():
            pipeline.hsetnx(key, field, value).hsetnx(key, field, value[::-1]).hget(key, field)
        pipeline.hmget(key, ["none", *values]).hscan(key, count=1000).hgetall(key).incrby(f"{key}-count", 2)
        pipeline.execute_command("HSET", key).hset(key, "1", values[b"%d" % CHUNK]).hget(key, "1")
        for field in values:
            pipeline.hget(key, field).hdel(key, field).hexists(key, field)
        return [str(one) if isinstance(one, Exception) else one for one in pipeline.execute(False)]

    assert session(servers.gcs, "proxied") == session(servers.primary, "direct")

    servers.gcs.hset("h", "kept", kept := os.urandom(3 * CHUNK))
    with socket.create_connection(servers.address) as unfinished:
        unfinished.sendall(encode(b"HSET", b"h", b"unfinished", bytes(40 * CHUNK))[:-CHUNK])
        wait_until(lambda: any(b"unfinished" in one for one in servers.primary.hvals(large_values.INDEX)))
    wait_until(lambda: len(servers.direct[2].keys("raykeeper:large-value:*")) == 1, what="the sweep")
    assert (servers.gcs.hgetall("h"), servers.primary.hstrlen("h", "kept") < 100) == ({b"kept": kept}, True)

    servers.primary.hdel(servers.primary.hget("h", "kept"), CHUNK)
    with pytest.raises(redis.ConnectionError):
        servers.gcs.hget("h", "kept")


@pytest.mark.parametrize("count", [3, 5])
def test_a_write_waits_for_a_majority_and_never_fails(start, count):
    servers, spare = start(count), range(1, count // 2 + 1)

    beat = int(servers.primary.get(BEAT) or 0)
    servers.signal(signal.SIGSTOP, *spare)
    assert servers.gcs.hset("h", "without a minority", bytes(2 * LARGE)) == 1
    assert int(servers.direct[-1].get(BEAT)) > beat

    servers.signal(signal.SIGSTOP, count - 1)
    write = servers.pool.submit(servers.gcs.hset, "h", "without a majority", "x")
    assert is_held(servers, write, "without a majority")
    read = servers.pool.submit(servers.client().hget, "h", "without a majority")
    assert is_held(servers, read, "without a majority")

    servers.signal(signal.SIGCONT, *range(1, count))
    assert (write.result(), read.result()) == (1, b"x")
    servers.wait_until_all_are_in_step()


def test_a_replaced_primary_acknowledges_nothing_though_a_replica_still_follows_it(start):
    servers = start()
    servers.has_lease = False
    assert servers.gcs.hset("h", "on every replica", "x") == 1

    servers.direct[1].replicaof("NO", "ONE")
    write = servers.pool.submit(servers.gcs.hset, "h", "late", "x")
    assert is_held(servers, write, "late")
    assert servers.direct[2].hexists("h", "late")

    servers.primary.replicaof("127.0.9.2", servers.peering.redis_port)
    wait([write])
    assert isinstance(write.exception(), redis.ConnectionError)
