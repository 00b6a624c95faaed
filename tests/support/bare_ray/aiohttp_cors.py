"""With this folder on PYTHONPATH, Ray runs as it does when installed without its extras."""

raise ModuleNotFoundError("No module named 'aiohttp_cors'", name="aiohttp_cors")
