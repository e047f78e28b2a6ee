"""Private: sharing memory between processes.

exporting  ->  server  <-  wire  ->  link  <-  importing
"""
