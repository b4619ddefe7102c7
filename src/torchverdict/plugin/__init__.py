"""The pytest plugin. pytest loads it in every run, so it imports torch only once a test is to be judged."""
