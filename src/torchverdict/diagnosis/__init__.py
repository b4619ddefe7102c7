"""`analyze`: the place, the cause and a tested workaround for each finding."""
