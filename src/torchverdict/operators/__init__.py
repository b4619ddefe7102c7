"""All that torchverdict knows about particular operators. No other package names one."""
