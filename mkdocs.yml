site_name: pyro_ising
theme: readthedocs
nav:
  - Which to use: index.md
  - The model: model.md
  - Reading tables: reading.md
  - Rows: rows.md
  - Missing cells and resampling: tables.md
  - Sampling: sampling.md
  - Learning: learning.md
  - The kinetic model: kinetic.md
  - Fitting a time series: lags.md
  - Wide tables: wide.md
  - Comparing groups: comparing.md
  - Bayesian inference: bayes.md
  - Checks: checks.md
  - Training loops: training.md
  - Pictures: plots.md
  - Conversions: interop.md
  - Several machines: executors.md
  - Saving: saving.md
  - Moving over: moving.md
  - Speed: speed.md
  - GPUs: gpu.md
  - Limits: limits.md
  - API: api.md
  - Validation: benchmarks.md
  - Architecture: architecture.md
  - Changelog: changelog.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            filters: ["!^_"]
            docstring_options:
              warn_missing_types: false
