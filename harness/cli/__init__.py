"""The command line. `main` only declares it, so that --help imports nothing heavy."""
