site_name: optx
site_description: Gradient transformations for JAX that extend Optax
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 2
            show_source: false
            show_root_heading: true
            show_root_full_path: false
            docstring_section_style: list
nav:
  - index.md
  - choosing.md
  - matrices.md
  - models.md
  - sparse.md
  - memory.md
  - steps.md
  - groups.md
  - porting.md
  - huggingface.md
  - config.md
  - scaling.md
  - accelerators.md
  - checkpoints.md
  - formats.md
  - performance.md
  - rules.md
  - API reference:
      - api.md
      - api-compat.md
  - internals.md
  - contributing.md
