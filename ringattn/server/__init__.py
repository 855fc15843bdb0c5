"""The HTTP service. The scheduler keeps the main thread of rank 0, and uvicorn runs beside it."""
