name: ci
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      # The repository's variable TORCH_INDEX, if it is set, spares the job CUDA; see the Makefile.
      - run: .ci/run
        env:
          TORCH_INDEX: ${{ vars.TORCH_INDEX }}
      - name: Gate the sound examples
        run: .venv-dev/bin/softfuzz check --junit softfuzz-report/junit.xml
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: softfuzz-report
          path: softfuzz-report/
