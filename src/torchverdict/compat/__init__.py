"""Every private torch import and patch. `probes.verify` checks that each is where this package expects it."""
