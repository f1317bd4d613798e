"""What only a bare socket can ask: pipelining, repeats and the calls that pyfluss lacks."""

import pyarrow as pa
import pytest

from support.waiting import PATIENCE
from support.wire import (
    Api,
    Connection,
    arrow_message,
    code_of,
    decode,
    encode_key,
    encode_row,
    kv_batch,
    kv_record,
    log_batch,
    rows_of,
)


@pytest.fixture
def connection(dev):
    with Connection(dev.bootstrap) as connection:
        connection.versions()
        yield connection


@pytest.fixture
def sums(dev, connection, table):
    """The id of a new table."""
    dev.cli("table", "create", table, "--columns", "id INT, n BIGINT", "--key", "id", "--option", "fields.n.agg=sum")
    dev.wait_green()
    return connection.table_id(table)


def addition(number, **header):
    return kv_batch([kv_record(encode_key(1), encode_row(1, number))], **header)


def fetch(table_id, offset=0, wait_ms=0, projection=None):
    table = {1: table_id, 2: projection is not None, 3: projection, 4: {2: 0, 3: offset, 4: 2**20}}
    return {1: -1, 2: 2**24, 3: table, 4: wait_ms, 5: 1}


def fetched(reply):
    return decode(decode(reply[1][0])[2][0])


def test_a_parked_fetch_blocks_nothing_and_wakes_on_a_write(connection, sums):
    # Longer than the socket's timeout, so only the write can end it in time.
    parked = connection.send(Api.FETCH_LOG, fetch(sums, wait_ms=int(PATIENCE * 5000)))
    assert rows_of(connection.lookup(sums, [encode_key(1)])) == [None]
    connection.send(Api.PUT_KV, {1: -1, 2: sums, 3: 30_000, 5: {2: 0, 3: addition(1)}}, version=2)
    result = fetched(dict(connection.receive() for _ in range(2))[parked])
    assert (code_of(result), result[5]) == (0, [1])
    assert any(result[8])


@pytest.mark.parametrize("wait_ms", [None, 0, 50])
def test_a_fetch_with_nothing_to_give_ends(connection, sums, wait_ms):
    result = fetched(connection.call(Api.FETCH_LOG, fetch(sums, wait_ms=wait_ms)))
    assert code_of(result) == 0
    assert not any(result[8])


def test_a_fetch_waits_for_its_least_size(connection, sums):
    connection.put(sums, addition(1))
    parked = connection.send(Api.FETCH_LOG, fetch(sums, wait_ms=10_000) | {5: 1000})
    assert rows_of(connection.lookup(sums, [encode_key(2)])) == [None]
    many = kv_batch([kv_record(encode_key(key), encode_row(key, 1)) for key in range(2, 102)])
    connection.send(Api.PUT_KV, {1: -1, 2: sums, 3: 30_000, 5: {2: 0, 3: many}}, version=2)
    assert fetched(dict(connection.receive() for _ in range(2))[parked])[5] == [101]


def test_a_filter_leaves_out_the_batches_without_a_match(dev, connection, table):
    dev.cli("table", "create", table, "--columns", "id INT")
    for batch in ([1, 2], [3, 9], [4]):
        dev.put(table, [{"id": number} for number in batch])
    request = fetch(connection.table_id(table))
    request[3][5] = {1: 0, 2: {1: 4, 2: 0, 3: {1: 3, 2: 0, 4: 5}}}
    result = fetched(connection.call(Api.FETCH_LOG, request))
    [records] = result[8]
    assert (int.from_bytes(records[:8], "little"), int.from_bytes(records[8:12], "little")) == (2, len(records) - 12)
    assert result[9] == [5]


def test_bad_fetches_get_their_codes(connection, sums):
    connection.put(sums, addition(1))
    assert code_of(fetched(connection.call(Api.FETCH_LOG, fetch(sums, offset=9)))) == 19
    for projection in ([], [1, 0], [0, 0], [2]):
        assert code_of(fetched(connection.call(Api.FETCH_LOG, fetch(sums, projection=bytes(projection))))) == 34


def test_pipelined_writes_apply_in_order_and_once(connection, sums):
    [writer] = connection.call(Api.INIT_WRITER, {})[1]
    batches = [addition(1, writer=writer, sequence=sequence) for sequence in range(50)]
    sent = [connection.send(Api.PUT_KV, {1: -1, 2: sums, 3: 30_000, 5: {2: 0, 3: batch}}, 2) for batch in batches]
    replies = dict(connection.receive() for _ in sent)
    results = [decode(replies[request][1][0]) for request in sent]
    assert [(code_of(result), result[5]) for result in results] == [(0, [2 * n + 1]) for n in range(50)]

    assert code_of(connection.put(sums, batches[-3])) in (0, 32)
    assert code_of(connection.put(sums, addition(1, writer=writer, sequence=60))) == 31
    assert rows_of(connection.lookup(sums, [encode_key(1)])) == [encode_row(1, 50)]


def test_every_legal_acks_is_answered(connection, sums):
    assert [code_of(connection.put(sums, addition(1), acks=acks)) for acks in (0, 1, -1, 2)] == [0, 0, 0, 18]
    assert rows_of(connection.lookup(sums, [encode_key(1)])) == [encode_row(1, 3)]


def test_a_lookup_can_insert_what_is_missing(connection, dev, table):
    dev.cli("table", "create", table, "--columns", "name STRING, id BIGINT", "--key=name", "--auto-increment=id")
    dev.wait_green()
    table_id = connection.table_id(table)
    for names, ids in (("a", [1]), ("bab", [2, 1, 2])):
        result = connection.lookup(table_id, [encode_key(name) for name in names], insert=True)
        assert rows_of(result) == [encode_row(*row) for row in zip(names, ids, strict=True)]
    assert dev.cli("scan", table, "--count") == [2]


def test_an_append_with_part_of_a_millisecond_in_a_time_is_refused(connection, dev, table):
    dev.cli("table", "create", table, "--columns", "t TIME(6)", "--buckets", 1)
    dev.wait_green()

    def append(micros):
        message = arrow_message(pa.array([micros], pa.time64("us")))
        return connection.produce(connection.table_id(table), log_batch(message, 1))

    refused = append(123_456)
    assert code_of(refused) == -1 and b"whole milliseconds" in refused[4][0]
    assert code_of(append(123_000)) == 0
    assert [change["row"] for change in dev.cli("changes", table)] == [{"t": "00:00:00.123"}]


def test_a_scan_pages_through_a_bucket(connection, dev, table, sums):
    dev.put(table, [{"id": n, "n": n} for n in range(200)])
    page = connection.call(Api.SCAN_KV, {2: {1: sums, 3: 0}, 3: 0, 4: 256})
    scanner, counts = page[3], []
    for sequence in range(1, 202):
        assert code_of(page, 1) == 0, page
        counts += [int.from_bytes(records[5:9], "little") for records in page[5]]
        if page[4] != [1]:
            break
        page = connection.call(Api.SCAN_KV, {1: scanner, 3: sequence, 4: 256})
    assert sum(counts) == 200
    assert len(counts) > 1


def test_health_counts_the_replicas(connection, dev, sums):
    health = connection.call(Api.CLUSTER_HEALTH, {})
    [server] = dev.cli("status")[0]["servers"]
    assert [health[field] for field in range(1, 6)] == [[server["num_replicas"]]] * 4 + [[0]]


def test_metadata_names_the_advertised_address(start_cluster):
    cluster = start_cluster(flags=["--fluss-advertise", "localhost:19123"])
    with Connection(cluster.bootstrap) as connection:
        connection.versions()
        [server] = map(decode, connection.call(Api.METADATA, {})[2])
    assert (server[2], server[3]) == ([b"localhost"], [19123])
