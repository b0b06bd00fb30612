site_name: jaxagents
strict: true
use_directory_urls: false  # So that the built pages also open as files.
exclude_docs: "*.py"
hooks: [docs/hooks.py]
watch: [jaxagents, examples, README.md, CHANGELOG.md]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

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
            line_length: 80
            show_overloads: false
            members_order: source
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, returns_named_value: false, returns_multiple_items: false}
            filters: ["!^_", "^__(call|getitem)__$"]

not_in_nav: examples/*
nav:
  - Start:
      - Home: index.md
      - Tutorial: tutorial.md
      - boundaries.md
      - own-loop.md
      - examples.md
      - troubleshooting.md
  - Collect:
      - collectors.md
      - environments.md
      - host-environments.md
      - actions.md
      - agents.md
      - recipes.md
  - Learn:
      - targets.md
      - recurrence.md
      - packing.md
      - replay.md
      - scaling.md
  - Data:
      - formats.md
      - minari.md
      - iterators.md
      - specs.md
  - Reference:
      - reference/envs.md
      - reference/steps.md
      - reference/targets.md
      - reference/networks.md
      - reference/packing.md
      - reference/replay.md
      - reference/data.md
      - reference/specs.md
      - reference/spec-modules.md
  - Project:
      - migrating.md
      - scores.md
      - benchmarks.md
      - CHANGELOG.md
      - contributing.md
