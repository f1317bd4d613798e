"""SASL/PLAIN against the users file."""

import pytest

from support.checks import fails_with
from support.cluster import Cluster, tabletd
from support.wire import Api, Connection, Refused

PASSWORDS = {"admin": "correct horse", "writer": "battery-staple", "reader": "pässwörd"}


@pytest.fixture(scope="module")
def shared_guarded(tmp_path_factory):
    root = tmp_path_factory.mktemp("logins")
    for role, password in PASSWORDS.items():
        added = tabletd("user", "add", role, "--users", root / "users", "--role", role, stdin=password + "\n")
        assert added.returncode == 0, added.stderr
    flags = ["--users", str(root / "users"), "--set", "node-secret=shared-by-the-test-nodes"]
    with Cluster(root, servers=3, flags=flags, login=("admin", PASSWORDS["admin"])) as cluster:
        cluster.wait_green()
        yield cluster


@pytest.fixture
def guarded(shared_guarded, witnesses):
    witnesses.append(shared_guarded)
    return shared_guarded


def test_each_role_may_do_its_part_and_no_more(client_name, connect, guarded, table):
    rows = [{"id": 1, "n": 1}]
    client = connect(client_name, guarded.bootstrap, user="admin", password=PASSWORDS["admin"])
    client.create_table(table, "id INT, n INT", key="id")

    client.connect(guarded.bootstrap, user="writer", password=PASSWORDS["writer"])
    client.upsert(table, rows)
    with fails_with(48):
        client.call("drop_table", table=table)

    client.connect(guarded.bootstrap, user="reader", password=PASSWORDS["reader"])
    assert client.lookup(table, rows) == [change["row"] for change in client.changes(table, 1)] == rows
    # The Rust client and pyfluss drop the code when they cannot get a writer id.
    with fails_with(48, None, saying="the role writer"):
        client.upsert(table, [{"id": 1, "n": 2}])
    assert guarded.cli("scan", table) == rows


def test_a_client_without_the_right_password_is_refused(client, guarded):
    for login in ({"user": "admin", "password": "wrong"}, {"user": "nobody", "password": PASSWORDS["admin"]}, {}):
        with fails_with(46):
            client.connect(guarded.bootstrap, **login).call("list_databases")


def test_a_login_is_refused_where_none_is_configured(client, dev):
    with fails_with(46):
        client.connect(dev.bootstrap, user="admin", password="anything").call("list_databases")


def test_only_versions_are_told_before_a_login(guarded):
    with Connection(guarded.bootstrap) as connection:
        apis = connection.versions().keys() - {Api.API_VERSIONS, Api.AUTHENTICATE}
    for api in apis:
        with Connection(guarded.bootstrap) as connection, pytest.raises(Refused, match="code 46"):
            connection.call(api, {})


@pytest.mark.parametrize(
    "token", [b"", b"\0admin", b"\0admin\0", b"\0\xff\0\xff", b"admin\0reader\0" + "pässwörd".encode()]
)
def test_a_malformed_token_logs_nobody_in(guarded, token):
    with Connection(guarded.bootstrap) as connection:
        connection.versions()
        with pytest.raises(Refused, match="code 46"):
            connection.call(Api.AUTHENTICATE, {1: "PLAIN", 2: token})
        with pytest.raises((Refused, ConnectionError)):
            connection.call(Api.LIST_DATABASES, {})


def test_the_users_file_holds_no_password(guarded):
    stored = (guarded.root / "users").read_text(encoding="utf-8")
    assert not any(password in stored for password in PASSWORDS.values())
