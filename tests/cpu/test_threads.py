import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from native_programs import normal, run, runner

from headrace.backends.cpu.backend import NativeBackend
from headrace.backends.cpu.cores import usable_cores
from headrace.backends.cpu.system.linux import least_quota


def network(b, x, w):
    y = b.tanh(x @ w)
    return y / b.sum(y * y), b.sum(y, [0])


INPUTS, WEIGHTS = [normal(4096, 70)], [normal(70, 90)]


def test_results_do_not_depend_on_the_number_of_threads():
    alone, *others = (run(network, INPUTS, WEIGHTS, NativeBackend(n)) for n in (1, 2, 3, 16, 64))
    for results in others:
        for got, want in zip(results, alone):
            np.testing.assert_array_equal(got, want)


def test_many_threads_may_call_one_program():
    call = runner(network, INPUTS, WEIGHTS, NativeBackend(2))
    inputs = [INPUTS[0] * scale for scale in range(1, 9)] * 6
    with ThreadPoolExecutor(8) as pool:
        for x, got in zip(inputs, list(pool.map(call, inputs))):
            np.testing.assert_array_equal(got[0], call(x)[0])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads through /proc")  # noqa: PTH112
@pytest.mark.posix
def test_a_forked_child_starts_workers_of_its_own():
    call = runner(network, INPUTS, WEIGHTS, NativeBackend(3))
    want = call(*INPUTS)[0]

    def child():
        is_right = np.array_equal(call(*INPUTS)[0], want)
        os._exit(0 if is_right and len(os.listdir("/proc/self/task")) == 3 else 1)  # noqa: PTH208

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_subnormals_are_flushed_inside_a_call_only():
    small = np.float32([1e-20])
    assert run(lambda b, x: x * x, [small])[0] == 0
    assert small * small > 0


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "250000 100000"}, 3),
        ({"proc/self/cgroup": "0::/pod/app", "sys/fs/cgroup/pod/cpu.max": "50000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "5:memory:/x\n4:cpu,cpuacct:/docker/x",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            2,
        ),
    ],
)
@pytest.mark.posix
def test_quotas_limit_the_cores(files, cores, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert min(least_quota(str(tmp_path)), 8) == cores


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has an affinity")
def test_the_affinity_limits_the_cores():
    allowed = os.sched_getaffinity(0)
    assert usable_cores() == min(len(allowed), least_quota("/"))
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)
