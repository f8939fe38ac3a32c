from tests.conformance.cases import LinearCase


def pytest_collection_modifyitems(items):
    """A linear graph reaches its kernels through CuPy's arrays, which the emulator is not."""

    def possible(item):
        values = getattr(getattr(item, "callspec", None), "params", {}).values()
        emulated = any(isinstance(value, str) and value == "emulated" for value in values)
        return not (emulated and any(isinstance(value, LinearCase) for value in values))

    items[:] = filter(possible, items)
