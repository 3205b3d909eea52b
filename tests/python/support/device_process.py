"""Running tests in a process that has the stand-in device, since a back end cannot be removed."""

import inspect
import multiprocessing
import runpy
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import pytest

import logitcheck as lc
from support import stand_in_device


def device_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), stand_in_device.install)


def process_with_operators():
    """In it, our kernels take the device's tensors too."""
    process = device_process()
    process.submit(lc.build_info).result()  # loads the operators
    process.submit(stand_in_device.install_operators, "logitcheck").result()
    return process


def on_the_device(test):
    """The test runs in the `device_process` that its module's fixture `worker` gives."""

    def sent(worker, **arguments):
        worker.submit(_run, inspect.getfile(test), test.__name__, arguments).result()

    parameters = inspect.signature(test).parameters.values()
    sent.__signature__ = inspect.Signature([inspect.signature(sent).parameters["worker"], *parameters])
    sent.body = test
    return sent


def _run(file, name, arguments):
    try:
        _tests_in(file)[name].body(**arguments)
    except pytest.fail.Exception as failure:  # it cannot be pickled
        raise AssertionError(str(failure)) from failure


_tests_in = cache(runpy.run_path)
