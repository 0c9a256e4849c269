site_name: keras_vit
site_description: The Vision Transformer for Keras 3, on JAX, TensorFlow and PyTorch
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
nav:
  - index.md
  - Tutorials: [tutorials/first-classifier.md, tutorials/build-a-vit.md, choosing.md]
  - Models: [models.md, weights.md, families.md, efficientnet.md, checkpoints.md, own-block.md]
  - Using a model: [prediction.md, zero-shot.md, inspection.md, export.md, commands.md]
  - Data: [data.md, label-files.md, tfds.md, input-pipeline.md, limits.md]
  - Training:
      - auto.md
      - fine-tuning.md
      - regression.md
      - recipes.md
      - custom-training.md
      - distillation.md
      - self-supervised.md
      - runs.md
      - training-at-scale.md
  - Scores and studies: [evaluation.md, benchmarks.md, paper.md, studies.md]
  - Measurements: [performance.md, validation.md]
  - Reference:
      - api.md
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
  - development.md
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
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
