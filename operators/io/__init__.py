"""Operators that reach outside the net: files, data sets, queues, printing and Python."""
