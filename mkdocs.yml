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
nav:
  - index.md
  - Guides:
      - tutorial.md
      - recipes.md
      - usage.md
      - curve.md
      - threats.md
      - queries.md
      - tasks.md
      - corruptions.md
      - defences.md
      - perturb.md
      - drop-ins.md
      - models.md
      - data.md
      - results.md
      - paper.md
      - leaderboard.md
      - tuning.md
      - studies.md
      - own-attack.md
  - Explanation: [race.md, methods.md, guarantees.md, claims.md]
  - Reference:
      - reference.md
      - attacks.md
      - race-settings.md
      - inputs.md
      - formats.md
      - compatibility.md
      - benchmarks.md
  - Internals: [architecture.md, kernels.md, internals.md]
