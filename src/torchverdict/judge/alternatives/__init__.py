"""Other legal outcomes than eager mode's: free choices, close calls and other random numbers."""
