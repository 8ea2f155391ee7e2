import socket
from pathlib import Path

import pytest
from support import finish, only_on, start_python

from keras_fc.numerics import KERAS_RELEASE

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("distributed_run.py")
FIT_USES_DDP = KERAS_RELEASE >= (3, 16)


@pytest.mark.parametrize(
    "engine",
    [
        pytest.param("mirrored", marks=only_on("tensorflow")),
        pytest.param("data_parallel", marks=only_on("jax")),
    ],
)
def test_two_devices(engine):
    assert "agrees with one device" in finish(start_python(SCRIPT, engine, JAX_PLATFORMS="cpu"))


@pytest.mark.parametrize(
    "engine",
    [
        pytest.param("jax_processes", marks=only_on("jax")),
        pytest.param(
            "ddp",
            marks=[only_on("torch"), pytest.mark.skipif(not FIT_USES_DDP, reason="needs 3.16")],
        ),
    ],
)
def test_two_processes(engine):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        _, port = probe.getsockname()
    on_loopback_cpus = {
        "GLOO_SOCKET_IFNAME": "lo",
        "JAX_PLATFORMS": "cpu",
        "KERAS_TORCH_DEVICE": "cpu",
    }
    workers = [start_python(SCRIPT, engine, rank, port, **on_loopback_cpus) for rank in (0, 1)]
    try:
        assert all("agrees with one device" in finish(worker) for worker in workers)
    finally:
        for worker in workers:
            worker.kill()
