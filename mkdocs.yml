site_name: treefreeze
site_description: Say once what in a JAX pytree trains, down to single array elements, and how.
strict: true

theme:
  name: material
  font: false
  palette:
    primary: teal
    accent: teal
  features: [navigation.sections, navigation.footer, content.code.copy, toc.integrate]

markdown_extensions:
  - admonition
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

validation:
  omitted_files: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_overloads: false
            show_attribute_values: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
              returns_multiple_items: false
              returns_named_value: false
            filters: ["!^_", "!^tree_", "^__call__$"]

nav:
  - Home: index.md
  - Start:
      - tutorial.md
      - selecting.md
      - switching.md
  - Common problems:
      - how-to/hold-part-of-an-array.md
      - how-to/learn-an-index.md
      - how-to/freeze-a-submodel.md
      - how-to/nan-gradients.md
      - how-to/diagnose.md
      - how-to/integer-leaves.md
  - Whole jobs:
      - fine-tuning.md
      - adapters.md
      - peft.md
      - fitting.md
      - recipes.md
      - checkpoints.md
      - devices.md
  - Reference:
      - api.md
      - speed.md
      - figures.md
      - limits.md
      - file-format.md
