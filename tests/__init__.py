"""A regular package, so that no installed package that is also named `tests` can shadow it."""
