"""The side that runs in workers and fork servers."""
