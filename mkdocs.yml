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
  - Start: [index.md, tutorial.md, recipes.md]
  - Evaluate: [usage.md, paper.md, curve.md, threats.md, tasks.md, corruptions.md, defences.md, perturb.md, drop-ins.md]
  - Models, data and results: [models.md, data.md, results.md, leaderboard.md, tuning.md]
  - Understand: [race.md, attacks.md, guarantees.md, benchmarks.md, studies.md, claims.md]
  - Extend: [reference.md, own-attack.md, kernels.md, architecture.md]
