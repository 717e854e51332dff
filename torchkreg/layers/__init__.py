"""The modules: they take data in, hold the fitted state, and save it."""
