"""Transforms: encode an upload on the client, decode it on the server."""
