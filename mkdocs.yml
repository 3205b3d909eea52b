# `make docs` builds the manual into build/site. Neither the build nor the pages reach another host.
site_name: logitcheck
site_description: Tells whether two implementations of a model agree, and if not, where and why
site_dir: build/site
use_directory_urls: false
exclude_docs: "*.py*"
hooks: [docs/hooks.py]
extra_css: [site.css]
watch: [python, CHANGELOG.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # its fonts come from Google
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # GitHub's anchors, so that a link works there too.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search:
      separator: '[\s\-_.,:=()\[\]"/]+'  # so that "rollout" finds check_rollout
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_labels: false
            separate_signature: true
            line_length: 88
            merge_init_into_class: true
            members_order: source
            docstring_section_style: list
            filters:  # members that only logitcheck itself calls; test_docstrings.py reads these lines
              - "!^_"
              - "!^(blocks|detail_blocks|figures|as_report|parts|coverage|row|applied|given|unmeasured)$"
              - "!^(limits_title|read_rows|step_result|sketch|check_tokenizer|read_text|read_chat|with_tokenizer)$"

nav:
  - Start:
      - What logitcheck does: index.md
      - Installing: install.md
      - Tutorial: tutorial.md
  - Your question:
      - My port: models.md
      - My engine: runners.md
      - My sharded step: steps.md
      - My rollouts: rollouts.md
      - My kernel: kernels.md
      - My quantisation: quantisation.md
      - My loss: losses.md
  - The method:
      - How a fault is found: method.md
      - Comparing logits: limits.md
  - Other topics:
      - Reports: reports.md
      - Traces: traces.md
      - Servers: servers.md
      - Weights: weights.md
      - Training loops: training.md
      - Golden files: goldens.md
      - Fingerprints: fingerprints.md
      - Dumps: dumps.md
      - Sharded logits: distributed.md
  - Migration:
      - From Liger: migrating-liger.md
      - From MaxText: migrating-maxtext.md
      - From NeMo-RL, verl or TRL: migrating-nemo-rl.md
      - From SGLang: migrating-sglang.md
      - From an earlier release: changelog.md
  - Reference:
      - Python: reference.md
      - Command line: command-line.md
      - File formats: formats.md
      - Accuracy: numerics.md
      - Speed: performance.md
      - Glossary: glossary.md
  - Working on logitcheck:
      - Contributing: contributing.md
      - Architecture: architecture.md
      - Writing a runner: new-runner.md
      - The PTX executor: executor.md
