import pytest

from tests.cluster.cluster import OPERATOR, Cluster
from tests.cluster.workspace import Workspace, models_folder, new_workspace


@pytest.fixture(scope="session")
def cluster():
    cluster = Cluster()
    cluster.kubectl("rollout", "status", *OPERATOR)
    return cluster


@pytest.fixture(scope="session")
def models(cluster):
    with models_folder() as folder:
        yield folder


@pytest.fixture(scope="session")
def shared_space(cluster, models):
    """One namespace for most tests, since binding a claim can take 15 s."""
    with new_workspace(cluster, models) as workspace:
        yield workspace


@pytest.fixture
def space(shared_space):
    yield shared_space
    shared_space.clear()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Show the state of a failed test's namespace before it is removed."""
    report = yield
    if report.failed:
        for value in getattr(item, "funcargs", {}).values():
            if isinstance(value, Workspace):
                log = value.cluster.kubectl("logs", *OPERATOR, "--tail=30", check=False).stdout
                report.sections += [("namespace", value.describe()), ("operator", log)]
    return report
