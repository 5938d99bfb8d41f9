"""The HTTP door. `gate`, `failures`, `listener` and `metrics_port` work without FastAPI."""
