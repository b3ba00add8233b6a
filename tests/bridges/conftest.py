import os

# Read when Ray and Flower are imported: they stay on loopback and report nothing, in this process too.
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_worker_niceness="0",  # by default Ray's workers starve while other tests keep the cores busy
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
)
os.environ.pop("RAY_ADDRESS", None)
