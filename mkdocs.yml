site_name: gradtx
strict: true
theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.sections
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.magiclink
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions:
              - docs/signatures.py
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
            heading_level: 3
            line_length: 80
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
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
      - sparse-models.md
      - catch-up.md
      - kernels.md
      - precision.md
      - saving.md
      - porting.md
      - devices.md
      - writing-a-rule.md
      - examples.md
  - Reference:
      - state.md
      - performance.md
  - API:
      - reference/optimizers.md
      - reference/stages.md
      - reference/wrappers.md
      - reference/schedules.md
      - reference/contrib.md
      - reference/training.md
      - reference/state.md
      - reference/nnx.md
      - reference/trees.md
      - reference/rules.md
  - Contributors:
      - architecture.md
      - contributing.md
