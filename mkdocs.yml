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
  - recipes.md
  - Memory: [limit.md, running.md, operations.md, gpu.md, keras.md, planning.md]
  - Training: [training.md, runs.md, doctor.md]
  - Data: [data.md, loader.md, packing.md, augmenting.md, sequences.md, feeding.md]
  - Many processes: [processes.md, spatial.md, stages.md, spark.md]
  - Workers out of step: [exchange.md, population.md, averaging.md, mining.md]
  - After training: [predicting.md, exporting.md, serving.md]
  - kernels.md
  - reference.md
  - measurements.md
  - Inside: [architecture.md, engine.md]
