"""The engine core, which turns requests into steps, and the model runners that execute them."""
