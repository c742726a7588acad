site_name: avl-prompts
site_description: Prompt methods for continual learning, as Avalanche strategies
use_directory_urls: false # The built site then opens from the disk, without a server.
exclude_docs: "*.py*"

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

extra_css: [style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [dataclasses, docs/api/option_tables.py]
            heading_level: 3
            line_length: 88
            show_bases: false
            show_labels: false
            show_signature_annotations: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true

nav:
  - Overview: index.md
  - tutorial.md
  - Guides:
      - guides/own-images.md
      - guides/own-method.md
      - guides/comparing.md
      - guides/sweeps.md
      - guides/protocols.md
      - guides/streams.md
      - guides/reproducing.md
      - guides/checkpoints.md
      - guides/cluster.md
      - guides/handing-over.md
      - guides/folder-to-model.md
      - guides/analyses.md
  - Methods:
      - methods/best.md
      - methods/l2p.md
      - methods/dualprompt.md
      - methods/single.md
      - methods/clip.md
      - methods/gradient-projection.md
      - methods/contrast.md
      - methods/class-statistics.md
      - methods/alignment.md
      - methods/coda.md
      - methods/simplecil.md
      - methods/ranpac.md
      - methods/inflora.md
      - methods/nsp2.md
      - methods/ease.md
      - methods/slca.md
      - methods/sd-lora.md
      - methods/baselines.md
  - Measurements:
      - results.md
      - speed.md
  - Reference:
      - reference/strategies.md
      - reference/data.md
      - reference/command-line.md
      - reference/metrics.md
      - reference/avalanche.md
  - API:
      - api/strategies.md
      - api/plugins.md
      - api/data.md
      - api/experiments.md
      - api/own-method.md
  - development.md
