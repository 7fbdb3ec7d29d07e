import pytest
import zmq

from pdserve_runtime.builtin.transfer.wire import endpoint


def test_an_endpoint_takes_either_family_and_the_wildcard():
    assert endpoint("127.0.0.1", 80) == "tcp://127.0.0.1:80"
    assert endpoint("::1", 8001) == "tcp://[::1]:8001"
    assert endpoint("*", 0) == "tcp://*:0"


def test_a_malformed_host_fails_as_zmq_would_so_that_only_its_pull_fails():
    with pytest.raises(zmq.ZMQError):
        endpoint("::::", 8001)
