site_name: gradtx
strict: true
theme:
  name: readthedocs
  highlightjs: false
hooks:
  - docs/reference.py
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Guides:
      - choosing.md
      - from-optax.md
      - flax-and-equinox.md
      - sparse-updates.md
      - kernels.md
      - precision.md
      - saving.md
      - porting.md
      - devices.md
      - writing-a-rule.md
      - examples.md
  - Reference:
      - reference.md
      - state.md
      - performance.md
  - Contributors:
      - architecture.md
      - contributing.md
extra_css:
  - extra.css
