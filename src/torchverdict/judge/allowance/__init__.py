"""How far legal rounding can move each element."""
