import itertools
import shutil
from contextlib import ExitStack

import pytest

from support.cluster import Cluster
from support.driver import CLIENTS, Driver

TABLE_NUMBERS = itertools.count()
WITNESSES = pytest.StashKey[list]()


def pytest_generate_tests(metafunc):
    """A test that uses `client_name` runs with each client, or with those that its `clients` mark lists."""
    if "client_name" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("clients")
        names = mark.args if mark else CLIENTS
        marks = {name: [] if name == "python" else [getattr(pytest.mark, name)] for name in names}
        metafunc.parametrize("client_name", [pytest.param(name, marks=marks[name]) for name in names])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        report.sections.append(("processes", "\n".join(each.output() for each in item.stash.get(WITNESSES, []))))
    return report


@pytest.fixture
def witnesses(request):
    """The clusters and drivers whose output a failure shows."""
    return request.node.stash.setdefault(WITNESSES, [])


@pytest.fixture(scope="session")
def shared_dev(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("dev")) as cluster:
        yield cluster
    shutil.rmtree(cluster.root)


@pytest.fixture
def dev(shared_dev, witnesses):
    witnesses.append(shared_dev)
    return shared_dev


@pytest.fixture
def start_cluster(tmp_path_factory, witnesses):
    """Takes the arguments of `Cluster`, but for its folder."""
    with ExitStack() as stack:

        def start(**arguments):
            cluster = Cluster(tmp_path_factory.mktemp("cluster"), **arguments)
            witnesses.append(cluster)
            stack.callback(shutil.rmtree, cluster.root)
            return stack.enter_context(cluster)

        yield start


@pytest.fixture
def cluster(start_cluster):
    return start_cluster(servers=3)


@pytest.fixture(scope="session")
def idle_drivers():
    idle = {name: [] for name in CLIENTS}
    yield idle
    for driver in itertools.chain(*idle.values()):
        driver.close()


@pytest.fixture
def connect(idle_drivers, witnesses):
    """`connect(client_name, bootstrap, **fields)` gives a driver that is the test's alone.

    Drivers are slow to start, so they are used again. Those that met another cluster than the shared one are not,
    because their abandoned clients would keep calling it.
    """
    taken = []

    def connect(client_name, bootstrap, reuse=False, **fields):
        driver = idle_drivers[client_name].pop() if reuse and idle_drivers[client_name] else Driver(client_name)
        taken.append((driver, reuse))
        witnesses.append(driver)
        return driver.connect(bootstrap, **fields)

    yield connect
    for driver, reuse in taken:
        if reuse and driver.is_running():
            idle_drivers[driver.name].append(driver)
        else:
            driver.close()


@pytest.fixture
def client(client_name, connect, dev):
    return connect(client_name, dev.bootstrap, reuse=True)


@pytest.fixture
def table():
    return f"fluss.t{next(TABLE_NUMBERS)}"
