"""A failing call as data, which `analyze` and `minify` can run without the user's program."""
