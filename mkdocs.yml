site_name: robfast
site_dir: build/manual
theme: readthedocs
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions: [pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            docstring_options: {warn_missing_types: false}
            extensions: [scripts/option_docs.py]
            show_bases: false
            members_order: source
            filters: ["!^_"]
hooks: [scripts/generated_docs.py]
nav:
  - index.md
  - Start here: [tutorial.md, usage.md, defences.md, paper.md, tuning.md, guarantees.md]
  - Other features:
      - inputs.md
      - threats.md
      - queries.md
      - tasks.md
      - corruptions.md
      - perturb.md
      - drop-ins.md
      - results.md
      - leaderboard.md
  - Reference: [attacks.md, race.md, benchmarks.md, formats.md, reference.md, architecture.md]
