"""One module for each way of reaching a kernel.

Most adapters write their glue as a few lines of Python and run that text, so the snippet in a
finding is the code that ran.
"""
