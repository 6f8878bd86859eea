name: ci
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run
      - name: Gate the sound examples
        run: .venv-dev/bin/softfuzz check --junit softfuzz-report/junit.xml
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: softfuzz-report
          path: softfuzz-report/
