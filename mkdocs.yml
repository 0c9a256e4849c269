site_name: keras_vit
site_description: The Vision Transformer for Keras 3, on JAX, TensorFlow and PyTorch
theme:
  font: false
  features: [content.code.copy, navigation.sections]
exclude_docs: "*.py"
nav:
  - index.md
  - Tutorials: [tutorials/first-classifier.md, tutorials/build-a-vit.md]
  - Making a classifier: [choosing.md, data.md, training.md, scores.md]
  - Using it: [prediction.md, export.md, inspection.md]
  - Changing a model: [models.md, checkpoints.md]
  - Training at length: [recipes.md, own-training.md, runs.md]
  - Our work: [paper.md, measurements.md, contributing.md]
  - Reference:
      - reference/commands.md
      - reference/weights.md
      - reference/recipes.md
      - reference/constructors.md
      - reference/kv.md
      - reference/inference.md
      - reference/data.md
      - reference/training.md
      - reference/evaluation.md
      - reference/inspection.md
      - reference/checkpoints.md
      - reference/models.md
      - reference/layers.md
validation:
  anchors: warn
markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - macros: {module_name: docs/reference/tables, render_by_default: false, on_error_fail: true, on_undefined: strict}
  - mkdocstrings:
      handlers:
        python:
          options:
            # The constructors are made from a table, so reading the source would not find them.
            force_inspection: true
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
            docstring_options: {warn_missing_types: false, returns_named_value: false, returns_multiple_items: false}
