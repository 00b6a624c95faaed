"""Shows a run in a browser and to Prometheus. It only reads, and never unpickles."""
