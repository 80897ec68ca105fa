site_name: outsize
site_dir: build/manual
theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from another site.
markdown_extensions: [pymdownx.superfences, pymdownx.highlight]
extra_css: [manual.css]
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters:  # The second has what only the library itself uses.
              - "!^_"
              - "!^(amended|store_everything|adapted_.*|reduce_for.*|build_.*|file|loading|evaluating|example|forward|prepared|warn_if.*|can_.*|shaped|is_random|is_idle.*|most_.*|read_stable|numbered_as|cropped_in.*|take|cache_counts|disagreement|bound_on)$"
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
nav:
  - index.md
  - Tutorials: [tutorials/first-steps.md, tutorials/scans.md, tutorials/language-model.md]
  - Guides:
      - recipes.md
      - Fit in memory: [running.md, limit.md, keras.md, gpu.md, planning.md]
      - Train: [training.md, metrics.md, runs.md, doctor.md, kernels.md]
      - Load data: [data.md, loader.md, augmenting.md, packing.md, sequences.md, feeding.md]
      - Use many devices: [processes.md, spatial.md, stages.md, spark.md]
      - Run independent workers: [exchange.md, population.md, averaging.md, mining.md]
      - Use the model: [predicting.md, exporting.md, serving.md]
  - Concepts: [engine.md, operations.md, resuming.md, one-answer.md, architecture.md]
  - Reference: [reference.md, files.md, formats.md, systems.md, measurements.md]
