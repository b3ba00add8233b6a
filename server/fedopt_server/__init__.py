"""The deployment server: gRPC service, roster and credentials."""
