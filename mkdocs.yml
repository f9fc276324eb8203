# `make docs` builds the manual as a site, which opens from the disk and needs no network.
site_name: hpcfl
strict: true
hooks: [docs/theme/hooks.py]
exclude_docs: |
  *.py
  __pycache__/

nav:
  - Home: index.md
  - Tutorials:
      - A whole study: tutorials/study.md
      - Porting a method: tutorials/porting.md
      - A clinical table: tutorials/clinical.md
      - LoRA on text: tutorials/lora.md
      - Moving to a cluster: tutorials/cluster.md
  - Experiments:
      - running.md
      - transfer.md
      - sweeps.md
      - tuning.md
      - reports.md
      - predicting.md
      - clusters.md
      - gpus.md
  - Data:
      - data.md
      - tables.md
      - images.md
      - text.md
  - Models and tasks:
      - tasks.md
      - models.md
      - pretrained.md
      - stacking.md
  - Methods:
      - methods.md
      - baselines.md
      - personal.md
      - robust.md
      - attacks.md
      - privacy.md
      - time.md
      - extending.md
  - Measurements:
      - results.md
      - transfer-results.md
      - outside.md
      - comparison.md
      - performance.md
  - Reference:
      - glossary.md
      - options.md
      - api.md
      - formats.md
      - architecture.md
      - credits.md

# Under `strict`, each of these warnings fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /source/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
extra_css: [theme/style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # The same anchors as on a code host.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search:
      separator: '[\s\-.,:;=()\[\]"`/]+' # So `alpha` finds `partition.alpha=0.1`.
  - offline
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # The source is read and not imported, so torch is not needed.
            docstring_style: null
            filters: ["!^_", "^__r?(add|sub|mul|truediv|neg)__$"]
            group_by_category: false
            heading_level: 3
            inherited_members: true
            line_length: 76
            members_order: source
            separate_signature: true
            show_attribute_values: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_root_members_full_path: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
