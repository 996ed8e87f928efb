site_name: perex
site_description: Statistics of per-example gradients for any JAX model
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette: {primary: indigo}

extra_css: [wide.css]
hooks: [docs/hooks.py]
exclude_docs: "*.py\n__pycache__"
watch: [perex, README.md, CHANGELOG.md]

markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences, toc: {permalink: true}]

plugins:
  - search
  - mkdocs-jupyter: {include: ["*.ipynb"], include_requirejs: false, cache: false}
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 2
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            line_length: 100
            members_order: source
            docstring_section_style: list

nav:
  - Home: index.md
  - Guide:
      - calling.md
      - gradients.md
      - privacy.md
      - second-order.md
      - curvature.md
      - sparse.md
      - flax-optax.md
      - devices.md
      - accuracy.md
      - migrating.md
  - Notebooks:
      - notebooks/1_quick_start.ipynb
      - notebooks/2_private_training.ipynb
      - notebooks/3_bad_labels.ipynb
      - notebooks/4_forgetting.ipynb
      - notebooks/5_gradient_noise.ipynb
      - notebooks/6_recommender.ipynb
      - notebooks/7_reinforcement_learning.ipynb
  - Reference:
      - reference/transforms.md
      - reference/stats.md
      - reference/optim.md
      - reference/results.md
      - reference/tools.md
  - Project:
      - performance.md
      - performance-tables.md
      - architecture.md
      - changelog.md
