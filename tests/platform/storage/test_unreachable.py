"""A bucket to which there is no connection."""

import os
import signal
import threading

import pytest

from kuaisim.core.paths import Location, StorageError
from tests.platform.helpers import free_port

pytestmark = pytest.mark.storage


@pytest.fixture(params=["gs://anonymous@lab/sim?", "s3://lab/sim?region=us-east-1&"])
def closed(request):
    return Location.of(f"{request.param}scheme=http&endpoint_override=127.0.0.1:{free_port()}")


def test_a_request_gives_up_and_says_why(closed):
    with pytest.raises(StorageError, match="that this machine can reach it"):
        closed.read()


@pytest.mark.parametrize("use", [Location.read, Location.write])
def test_ctrl_c_does_not_wait_for_the_request_to_give_up(closed, use, monkeypatch):
    monkeypatch.setattr("kuaisim.core.paths._GRACE_SECONDS", 0)
    threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt) as raised:
        use(closed)
    assert raised.value.__context__ is None
