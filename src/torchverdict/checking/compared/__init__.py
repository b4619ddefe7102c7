"""A call of `compare`, in which another implementation stands where the compiled code would."""
