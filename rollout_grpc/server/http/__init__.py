"""The HTTP API, with a folder for each dialect.

`admission`, `errors`, `listener` and `metrics_port` work without FastAPI.
"""
