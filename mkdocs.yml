site_name: cupyops
theme: readthedocs

nav:
  - index.md
  - Guides:
      - install.md
      - splatting.md
      - pipelines.md
      - restoration.md
      - projection.md
      - mri.md
      - microscopy.md
      - moving.md
  - Reference:
      - arrays.md
      - ssim.md
      - resize.md
      - crop_resize.md
      - bilateral.md
      - bilateral_grid.md
      - mode_seeking.md
      - proximal.md
      - solvers.md
      - gradients.md
      - torch.md
      - jax.md
      - dask.md
      - storage.md
      - speed.md
      - api.md
  - Internals:
      - architecture.md
      - generator.md
      - solver_internals.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: {warn_missing_types: false}
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
            filters: ["!^_"]
            show_bases: false
            merge_init_into_class: true
