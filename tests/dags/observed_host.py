"""The name under which workers are known, so that the API server asks only loopback for a running task's log."""


def loopback():
    return "127.0.0.1"
