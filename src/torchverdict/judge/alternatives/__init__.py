"""Legal outcomes other than eager mode's: free choices, near-ties and other random numbers."""
