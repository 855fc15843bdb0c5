"""The HTTP service. The engine core keeps the main thread of rank 0, and uvicorn runs beside it."""
