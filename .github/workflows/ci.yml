name: ci
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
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
  floors:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - name: Install the oldest versions that pyproject.toml allows
        run: >
          pip install ".[jax,onnxruntime,pytest,safetensors,scipy,transformers]" pytest-xdist
          "torch==2.9.*" "jax==0.8.*" "transformers==5.3.*" "numpy==2.1.*" "scipy==1.13.*"
          "pandas==2.2.*" "array-api-compat==1.10.*" "pytest==8.0.*"
      # The mock device needs a newer PyTorch.
      - run: >
          pytest -n 2 -k "not few_come_home" tests/auditing tests/scanning tests/recording
          tests/judging tests/running/test_memory.py tests/implementations/test_devices.py
