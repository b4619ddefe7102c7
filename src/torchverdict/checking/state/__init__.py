"""The state that a call can reach: finding it, keeping it, and giving a twin a copy of its own."""
