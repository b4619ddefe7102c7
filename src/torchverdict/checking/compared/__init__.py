"""A call of `compare`, in which another implementation takes the place of the compiled code."""
