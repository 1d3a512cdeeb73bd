"""The engine: binds plans to devices, runs them and times them."""
