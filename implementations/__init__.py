"""The code under test: built-ins, loading, framework adapters and the child process."""
