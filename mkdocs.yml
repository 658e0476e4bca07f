site_name: lisa-models
site_description: Linear attention for vision, as timm models and OpenMMLab backbones
strict: true
use_directory_urls: false  # so that site/index.html also works from a disk

exclude_docs: results/

theme:
  name: material
  font: false  # no request leaves the site
  features: [content.code.copy, navigation.sections, navigation.footer]

nav:
  - Which model?: index.md
  - Pretrained ViTs:
      - Features of large pictures: features.md
      - Your own model: swap.md
      - Landmark attention: landmarks.md
      - Converting a model: linearize.md
  - Training:
      - Classifiers: training.md
      - Segmentation and detection: openmmlab.md
      - ImageNet: imagenet.md
      - The paper's tables: paper-tables.md
      - Pictures: pictures.md
  - Trained models:
      - Checkpoints: checkpoints.md
      - Faster inference: optimize.md
      - Sharing: sharing.md
      - Export: export.md
      - Attention maps: attention-maps.md
  - LiSA:
      - Models: models.md
      - The operator: operator.md
      - Attentions: attentions.md
      - Ablations: ablations.md
      - Performance: performance.md
      - GPUs: gpu.md
  - mhla:
      - Fit and certify: mhla.md
      - Tables: mhla-tables.md
      - Machines: mhla-machines.md
      - Experiments: mhla-experiments.md
  - Reference:
      - Index of names: names.md
      - Commands: commands.md
      - Python API: api.md
      - Architecture: architecture.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_if_no_docstring: true
            show_source: false
            merge_init_into_class: true
            members_order: source
            separate_signature: true
            show_signature_annotations: true
            filters: ["!^_", "^__call__$"]
            docstring_options: {ignore_init_summary: true}

hooks: [tools/manual_pages.py]
