"""One command for a machine with a GPU: the numerical tests, and then the timings."""
