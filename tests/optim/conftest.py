from tests.scripted import one_thread  # noqa: F401
