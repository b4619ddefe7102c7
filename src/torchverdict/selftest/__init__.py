"""`torchverdict selftest`: is the judge right on this machine?"""
